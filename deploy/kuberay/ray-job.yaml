# A batch on one eight-GPU node, with no fetcher: each node stages by itself. docs/ray.md builds the image.
# Set the image, the three URIs and the Secret (AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_ENDPOINT_URL).
apiVersion: v1
kind: ConfigMap
metadata:
  name: llm-batch
data:
  batch.py: |
    import ray
    from ray.data.llm import vLLMEngineProcessorConfig

    from modelstage_vllm.ray import build_processor

    processor = build_processor(
        vLLMEngineProcessorConfig(
            model_source="s3://models/Qwen3-32B",
            engine_kwargs={"tensor_parallel_size": 8, "max_model_len": 8192},
            batch_size=64,
        ),
        preprocess=lambda row: {
            "messages": [{"role": "user", "content": row["question"]}],
            "sampling_params": {"max_tokens": 1024},
        },
        postprocess=lambda row: {"question": row["question"], "answer": row["generated_text"]},
    )

    if __name__ == "__main__":
        processor(ray.data.read_parquet("s3://batches/questions")).write_parquet("s3://batches/answers")
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: llm-batch
spec:
  entrypoint: python3 /opt/job/batch.py
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    # KubeRay (1.5.1 or later) makes a token for this cluster. Ray 2.61 does not start without one.
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {num-cpus: "0", num-gpus: "0"}
      template:
        spec:
          enableServiceLinks: false  # A Service named vllm would set VLLM_PORT, which breaks vLLM.
          securityContext: &pod-security
            runAsNonRoot: true
            seccompProfile: {type: RuntimeDefault}
          containers:
            - name: ray-head
              image: &image modelstage-ray:0.3.0
              # Here and not in runtimeEnvYAML, which Ray logs and shows on its dashboard.
              envFrom: &credentials
                - secretRef: {name: s3-credentials}
              resources:
                limits: {cpu: "2", memory: 8Gi}
              securityContext: &container-security
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities: {drop: [ALL]}
              volumeMounts:
                - &tmp-mount {name: tmp, mountPath: /tmp}  # The image's HOME, so the model is staged here.
                - &shm-mount {name: shm, mountPath: /dev/shm}
                - {name: job, mountPath: /opt/job}
          volumes:
            - &tmp {name: tmp, emptyDir: {}}
            - &shm {name: shm, emptyDir: {medium: Memory}}
            - {name: job, configMap: {name: llm-batch}}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 1
        minReplicas: 1
        maxReplicas: 1
        rayStartParams: {}
        template:
          spec:
            enableServiceLinks: false
            securityContext: *pod-security
            containers:
              - name: ray-worker
                image: *image
                envFrom: *credentials
                resources:
                  # Each rank reserves a CPU, and so does each of the other stages.
                  limits: {nvidia.com/gpu: 8, cpu: "32", memory: 256Gi}
                securityContext: *container-security
                volumeMounts: [*tmp-mount, *shm-mount]
            volumes: [*tmp, *shm]
  # KubeRay's own submitter pod does not pass Pod Security `restricted`.
  submitterPodTemplate:
    spec:
      restartPolicy: Never
      securityContext: *pod-security
      containers:
        - name: ray-job-submitter
          image: *image
          resources:
            limits: {cpu: "1", memory: 1Gi}
          securityContext: *container-security
          volumeMounts: [*tmp-mount]
      volumes: [*tmp]
