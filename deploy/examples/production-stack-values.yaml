# Values for vLLM's production-stack chart. It always runs `vllm serve`, so the fetcher stages and
# modelstage's load format streams. What `modelstage serve` adds is absent: see docs/kubernetes.md.
servingEngineSpec:
  startupProbe:
    periodSeconds: 10
    failureThreshold: 360
  containerSecurityContext:
    runAsNonRoot: true
    allowPrivilegeEscalation: false
    capabilities: {drop: [ALL]}
    seccompProfile: {type: RuntimeDefault}
  modelSpec:
    - name: llm
      repository: modelstage-server
      tag: 0.3.0
      modelURL: /mnt/models
      replicaCount: 1
      requestCPU: 2
      requestMemory: 16Gi
      requestGPU: 1
      # The chart hands this to both containers.
      envFromSecret: {name: s3-credentials}
      initContainer:
        name: fetcher
        image: modelstage-fetcher:0.3.0
        args: ["s3://models/SmolLM2-135M-Instruct", /mnt/models]
        extraVolumeMounts:
          - {name: model, mountPath: /mnt/models}
      vllmConfig:
        # Only with this key does the chart mount /dev/shm.
        tensorParallelSize: 1
        extraArgs:
          - --load-format=modelstage
          - --served-model-name=SmolLM2-135M-Instruct
          # The chart sets PROMETHEUS_MULTIPROC_DIR, and then only this brings the load metrics to /metrics.
          - --middleware=modelstage_vllm.middleware.ModelstageMiddleware
      extraVolumes:
        - {name: model, emptyDir: {}}
      extraVolumeMounts:
        - {name: model, mountPath: /mnt/models, readOnly: true}
