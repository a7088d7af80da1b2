# One model in three pipeline stages, on three single-GPU nodes. docs/ray.md builds the Ray image.
# Set the images, the URI and the Secret (AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_ENDPOINT_URL).
# A new URI changes the pods, so KubeRay brings up a second cluster and then switches over.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: llm
spec:
  serveConfigV2: |
    applications:
      - name: llm
        import_path: modelstage_vllm.ray:build_openai_app
        args:
          llm_configs:
            - model_loading_config: {model_id: llm, model_source: /mnt/models}
              engine_kwargs: {pipeline_parallel_size: 3, max_model_len: 8192}
              placement_group_config: {bundle_per_worker: {GPU: 1}, strategy: STRICT_SPREAD}
              deployment_config:
                autoscaling_config: {min_replicas: 1, max_replicas: 1}
  rayClusterConfig:
    rayVersion: "2.61.0"
    # KubeRay (1.5.1 or later) makes a token for this cluster. Ray 2.61 does not start without one.
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {num-gpus: "0"}
      template:
        spec:
          enableServiceLinks: false  # A Service named vllm would set VLLM_PORT, which breaks vLLM.
          securityContext: &pod-security
            runAsNonRoot: true
            seccompProfile: {type: RuntimeDefault}
          # The head builds the application, so its fetcher's revision is the one that the workers must have.
          initContainers:
            - &fetcher
              name: fetcher
              image: modelstage-fetcher:0.3.0
              args: ["s3://models/Qwen3-32B", /mnt/models, --sidecar]
              restartPolicy: Always
              envFrom: &credentials
                - secretRef: {name: s3-credentials}
              env: &settings
                - {name: MODELSTAGE_STATE_DIR, value: /var/lib/modelstage}
                # A fetcher cannot know which stage Ray will give its node.
                - {name: MODELSTAGE_HEAD_START, value: "0"}
              ports:
                - {name: status, containerPort: 9400}
              startupProbe:  # Ray starts once the model is known to be sound.
                httpGet: {path: /readyz, port: 9400}
                periodSeconds: 1
                timeoutSeconds: 5
                failureThreshold: 3600
              resources:
                requests: {cpu: 100m}
                limits: {memory: 512Mi}
              securityContext: &container-security
                allowPrivilegeEscalation: false
                readOnlyRootFilesystem: true
                capabilities: {drop: [ALL]}
              volumeMounts:
                - {name: model, mountPath: /mnt/models}
                - {name: state, mountPath: /var/lib/modelstage}
                - {name: tmp, mountPath: /tmp}
          containers:
            - name: ray-head
              image: &image modelstage-ray:0.3.0
              envFrom: *credentials
              env: *settings
              ports:
                - {name: gcs-server, containerPort: 6379}
                - {name: dashboard, containerPort: 8265}
                - {name: serve, containerPort: 8000}
              resources:
                limits: {cpu: "4", memory: 16Gi}
              securityContext: *container-security
              volumeMounts: &mounts
                - {name: model, mountPath: /mnt/models, readOnly: true}
                - {name: state, mountPath: /var/lib/modelstage}
                - {name: tmp, mountPath: /tmp}
                - {name: shm, mountPath: /dev/shm}
          volumes: &volumes
            - {name: model, emptyDir: {}}
            - {name: state, emptyDir: {}}
            - {name: tmp, emptyDir: {}}
            - {name: shm, emptyDir: {medium: Memory}}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 3
        minReplicas: 3
        maxReplicas: 3
        rayStartParams: {}
        template:
          spec:
            enableServiceLinks: false
            securityContext: *pod-security
            initContainers: [*fetcher]
            containers:
              - name: ray-worker
                image: *image
                envFrom: *credentials  # The weights are read here, not by the fetcher.
                env: *settings
                resources:
                  limits: {nvidia.com/gpu: 1, cpu: "6", memory: 32Gi}
                securityContext: *container-security
                volumeMounts: *mounts
            volumes: *volumes
