# Values for a 70B model in bf16 (141 GB), with each replica on four 80 GB GPUs:
#   helm install llm deploy/chart -f deploy/examples/llama-70b-values.yaml
# Set the registry, the URIs and the Secrets. The cluster needs KEDA and the Prometheus Operator.
images:
  registry: registry.example.com/ml

model:
  # A folder for each revision, so that a new version and its rollback are both a change of this line.
  uri: s3://models/llama-3.3-70b/v1
  # Otherwise clients would have to ask for "v1".
  servedName: llama-3.3-70b
  # Refuse weights that cannot be checked. `modelstage push` publishes their hashes.
  verify: require

s3:
  credentialsSecret: s3-credentials

server:
  # Tensor parallel, with 35 GB of weights on each GPU. The pod requests 16 cores and 32Gi.
  gpus: 4
  extraArgs: [--max-model-len=32768]
  resources:
    limits: {memory: 64Gi}
  apiKey:
    secret: llm-api-key

# A ninth of the model arrives while vLLM's image is pulled and it boots. The fetcher requests this on top.
headStart:
  size: 16Gi

# Later pods skip compiling. Whoever can write here can run code in the server, so let only a release that you
# trust publish, with readOnly: false. This one only reads.
warmCache:
  uri: s3://model-caches/llama-3.3-70b

# An answer of 8,000 tokens takes 400 s at 20 tokens a second.
terminationGracePeriodSeconds: 480

# Replace one replica at a time, on the GPUs that it frees. With four spare GPUs, swap the two numbers.
strategy:
  rollingUpdate: {maxSurge: 0, maxUnavailable: 1}

autoscaling:
  enabled: true
  minReplicas: 2
  maxReplicas: 6

podDisruptionBudget:
  enabled: true

networkPolicy:
  enabled: true

topologySpreadConstraints:
  - {maxSkew: 1, topologyKey: topology.kubernetes.io/zone, whenUnsatisfiable: ScheduleAnyway}

tolerations:
  - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

monitoring:
  enabled: true
  labels: {release: kube-prometheus-stack}
  alerts:
    labels: {team: ml-platform}
