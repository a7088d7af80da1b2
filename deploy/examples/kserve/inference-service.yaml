# Once a model. The service account and its annotated Secret are the ones that KServe's own initializer uses.
apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
metadata:
  name: llm
  annotations:
    serving.kserve.io/deploymentMode: Standard
spec:
  predictor:
    serviceAccountName: s3-reader
    storageContainerName: modelstage
    enableServiceLinks: false  # A Service named vllm would set VLLM_PORT, which breaks vLLM.
    terminationGracePeriodSeconds: 300  # Requests under way may take all that the sleep leaves.
    model:
      modelFormat: {name: modelstage}
      storageUri: s3a://models/SmolLM2-135M-Instruct
      # KServe gives the credentials and the endpoint to the initializer alone, but the server reads the weights.
      # So the Secret has AWS_ENDPOINT_URL too, unless the store is AWS. For a private CA, see docs/kserve.md.
      envFrom:
        - secretRef: {name: s3-credentials}
      # Name CPU and memory, or KServe's small defaults apply.
      resources:
        requests: {cpu: "2", memory: 16Gi}
        limits: {cpu: "8", memory: 16Gi, nvidia.com/gpu: "1"}
