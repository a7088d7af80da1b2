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
    model:
      modelFormat: {name: modelstage}
      storageUri: s3a://models/SmolLM2-135M-Instruct
      # KServe gives credentials to the initializer alone, but the server reads the weights.
      envFrom:
        - secretRef: {name: s3-credentials}
      # Name CPU and memory, or KServe's small defaults apply.
      resources:
        requests: {cpu: "2", memory: 16Gi}
        limits: {cpu: "8", memory: 16Gi, nvidia.com/gpu: "1"}
