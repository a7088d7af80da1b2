model:
  # Required: s3://bucket/prefix, or file:///path for a folder from extraVolumeMounts.
  uri: ""
  # The name in API requests. Default: the last segment of the URI. Set it if each revision has its own folder.
  servedName: ""

  # The rest are demands, for the fetcher, the server and prefetch alike. Leave out those that you do not want. An
  # empty one is an error, so that a shell variable that is not set cannot turn a check off. See docs/integrity.md.
  #
  # Refuse any other revision. `modelstage check` prints it.
  # expectRevision: "HEX"
  #
  # auto, the default, checks the bytes by the best evidence there is. require refuses weights that have none, and
  # off checks nothing.
  # verify: require
  #
  # Refuse any other content. `modelstage push` and `modelstage check` print the digest.
  # expectDigest: sha256:HEX
  #
  # Refuse a model that none of these public keys or CAs stands behind. Only a change of a pem replaces the pods.
  # signedBy: [{pem: TEXT}, {configMap: NAME, key: KEY}, {secret: NAME, key: KEY}]
  #
  # With a CA in signedBy: the names, one of which the signing certificate must have.
  # signers: [NAME]

# LoRA adapters, each loaded when a request first names it. Only with nodes: 1.
adapters:
  # Each folder below it is an adapter, for example s3://models/adapters.
  uri: ""
  # The most that staged adapters take of the node's disk. The server requests as much ephemeral-storage.
  size: 10Gi

s3:
  # A Secret whose keys become variables of both containers: AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and,
  # if you like, AWS_ENDPOINT_URL or AWS_S3_ENDPOINT. Leave it empty to use the service account's identity.
  credentialsSecret: ""
  # These win over the Secret. Empty means whatever the Secret or the AWS SDK says.
  endpoint: ""
  region: ""
  addressing: ""  # auto, path or virtual
  anonymous: false
  # How long the store may stay unreachable or stalled before the load fails.
  timeoutSeconds: 120
  # Private CAs, as a list of {configMap: NAME, key: KEY} or {secret: NAME, key: KEY}.
  caBundles: []
  # OpenShift: create a ConfigMap that the cluster fills with its trusted CAs, and trust those.
  injectTrustedCA: false

serviceAccount:
  # An existing account, or the name of the one to create (default: the release's).
  name: ""
  create: false
  # For example eks.amazonaws.com/role-arn.
  annotations: {}
  # Neither container calls the Kubernetes API. IRSA and EKS Pod Identity mount tokens of their own.
  automountToken: false

images:
  # Where you pushed the two images, for example registry.example.com/ml.
  registry: ""
  # An image without a tag or a digest gets the chart's appVersion.
  fetcher: modelstage-fetcher
  server: modelstage-server
  pullPolicy: IfNotPresent
  pullSecrets: []

fetcher:
  # sidecar: stays up, reports the load, and prefetches while the server's image is pulled.
  # init: stages and exits. The server then reports and prefetches by itself.
  mode: sidecar
  # Flags of `modelstage fetch`. The server also gets those about the store and the demands and, under a demand,
  # those that choose files: --include, --exclude, --weights and --ignore-index.
  extraArgs: []
  # Variables for the fetcher and for prefetch. They win over those of the same name in extraEnv. The server also
  # gets those about the store, the demands and the choice of files, but no credentials.
  extraEnv: []
  # Unless you name memory here, the request and the limit are 512Mi, plus headStart.size for a sidecar.
  resources:
    requests:
      cpu: 250m

server:
  # For each pod. Each GPU has one rank. Those that the parallel sizes in extraArgs leave are tensor parallel.
  gpus: 1
  gpuResource: nvidia.com/gpu
  # Flags of vLLM or of `modelstage serve`.
  extraArgs: []
  # Variables for the server alone. They win over those of the same name in extraEnv.
  extraEnv: []
  # The GPUs are added to the limits. A memory limit also bounds the stream's buffers.
  resources:
    # auto is 2 cores and 8Gi with one GPU. Each of several has 4 cores, and adds 6Gi. In init mode,
    # headStart.size is added too. It is never above your limit.
    requests:
      cpu: auto
      memory: auto
  # /dev/shm, through which vLLM's processes talk. Only what is used counts as memory.
  shmSize: 8Gi
  # Require the bearer token in this Secret on /v1. Like a demand, the name may be left out but not empty.
  apiKey:
    # secret: NAME
    key: api-key

headStart:
  # Memory for weights that are fetched while vLLM boots, in Mi or Gi. With 0 there is no head start.
  # A size below 3Gi also limits the memory through which the ranks then read, which can slow a fast link.
  size: 4Gi

# Keeps weights on the node, for restarts and for other pods. Name a claim or a hostPath to turn it on.
# Whoever can read the volume can read the models. See docs/kubernetes.md.
nodeCache:
  # A claim on a local volume. Most need podSecurityContext.fsGroup to be writable.
  existingClaim: ""
  # A folder on each node. Pod Security `baseline` and `restricted` forbid this.
  hostPath: ""
  # The kubelet makes a missing folder for root alone, so an init container that runs as root opens it to the
  # pod's group. With false there is no such container, and the pod waits until the folder exists.
  createHostPath: true
  # For example 500Gi. Empty leaves a fifth of the volume free.
  size: ""
  # A DaemonSet that fills the cache with model.uri before a server needs it.
  prefetch:
    enabled: false
    # URIs of more models in the same store. They get the demands under `model`, but not its revision or digest.
    extraModels: []
    # If both are empty, it takes the servers' nodeSelector and node affinity.
    nodeSelector: {}
    affinity: {}
    # If empty, the servers'.
    tolerations: []
    priorityClassName: ""
    # Unless you name memory here, the request and the limit are 512Mi. A cache in memory needs its size on top.
    resources:
      requests:
        cpu: 250m

warmCache:
  # Where replicas share vLLM's compile caches: s3://bucket/prefix, or a path from extraVolumeMounts.
  # It holds executable code, so whoever can write there can run code in the server. Only with nodes: 1.
  uri: ""
  # With false, this release's pods publish what they compile. Give that to one release that you trust.
  readOnly: true
  # A Secret with the private key (PEM) that signs what is published. With model.signedBy, pods run only a warm
  # cache that one of those keys signed.
  signKey:
    secret: ""
    key: key.pem

probes:
  # Staging may take this long, and then vLLM's start. Be generous: modelstage itself ends a stalled load.
  startupSeconds: 3600
  # Both ask vLLM's /health, which fails once the engine is dead.
  readiness: {periodSeconds: 5, timeoutSeconds: 5, failureThreshold: 2}
  liveness: {periodSeconds: 10, timeoutSeconds: 10, failureThreshold: 6}

# How long a pod may take to stop. Requests under way get this, less preStopSeconds and 10 s for the exit, as
# --grace-period, unless you set that yourself. A pod stops as soon as they have finished.
terminationGracePeriodSeconds: 300
# How long a pod goes on accepting requests after its deletion begins, while proxies stop sending them.
preStopSeconds: 5

service:
  type: ClusterIP
  port: 8000
  annotations: {}

ingress:
  enabled: false
  className: ""
  # Most controllers need one to allow long answers, such as nginx.ingress.kubernetes.io/proxy-read-timeout.
  annotations: {}
  # Host names. Empty means any.
  hosts: []
  # Path prefixes. server.apiKey guards /v1, but not all of vLLM's other paths.
  paths: [/v1]
  # As in an Ingress: [{secretName: NAME, hosts: [HOST]}].
  tls: []

# A route of the Gateway API.
httpRoute:
  enabled: false
  # Required: the Gateways, as [{name: NAME, namespace: NAMESPACE}].
  parentRefs: []
  annotations: {}
  hostnames: []
  paths: [/v1]
  # The longest that a request may take. 0s means no limit, and "" leaves it to the Gateway. Some Gateways,
  # such as GKE's, refuse a route that has one.
  timeout: ""

# A KEDA ScaledObject, which then owns the number of replicas. Prometheus must scrape the pods: see monitoring.
autoscaling:
  enabled: false
  # 0 needs one of extraTriggers, since a release without pods has no queue.
  minReplicas: 1
  maxReplicas: 4
  # One replica is wanted for this many requests in vLLM's queue.
  waitingRequests: 5
  # And one for this many that are being answered, which keeps busy replicas once the queue is empty. 0 is off.
  runningRequests: 32
  prometheus:
    # The Service that the Prometheus Operator makes for a Prometheus in the namespace `monitoring`.
    address: http://prometheus-operated.monitoring.svc:9090
    # More settings of KEDA's Prometheus scaler, such as authModes.
    metadata: {}
    # A TriggerAuthentication, as {name: NAME}.
    authenticationRef: {}
  # More of KEDA's triggers.
  extraTriggers: []
  # As in a HorizontalPodAutoscaler. A replica takes minutes to start, so it is given up slowly.
  behavior:
    scaleUp:
      stabilizationWindowSeconds: 60
      policies: [{type: Pods, value: 2, periodSeconds: 120}]
    scaleDown:
      stabilizationWindowSeconds: 900
      policies: [{type: Pods, value: 1, periodSeconds: 300}]

podDisruptionBudget:
  enabled: false
  # How many replicas a drain of nodes may take down at once. With nodes: 1, a percentage works too.
  maxUnavailable: 1

# Closes every port but the API's and the metrics' to other pods. vLLM's ranks talk on ports that have no password.
networkPolicy:
  # auto: if nodes is above 1. The ports that extraContainers declare then stay open too, unless you name clients.
  enabled: auto
  # Who may call the API, as the peers under a NetworkPolicy's `from`. Empty leaves both ports open to all,
  # or under auto to those whom your own policies allow.
  clients: []
  # With clients: who may scrape. vLLM has its metrics on the API's port, so these can reach the API too.
  scrapers:
    - namespaceSelector:
        matchLabels: {kubernetes.io/metadata.name: monitoring}
  # More ingress rules, as for a port of extraContainers.
  extraIngress: []
  # Egress rules for the store and its credentials. Empty leaves egress alone. DNS and the pods' own traffic are added.
  egress: []

monitoring:
  # A PodMonitor, a PrometheusRule and the dashboard. auto: if the Prometheus Operator is installed.
  enabled: auto
  # Labels by which your Prometheus selects them, for example {release: kube-prometheus-stack}.
  labels: {}
  # The stall alert needs 30s or less.
  interval: 10s
  alerts:
    enabled: true
    # The pods to watch, as a regular expression. Default: this release's.
    pods: ""
    # Labels for every alert. A severity here replaces the alerts' own.
    labels: {}
    # The annotation runbook_url. {alert} in it stands for the alert's name.
    runbookUrl: ""
    # A load is slow below this rate, or at a rate at which the whole model would take longer than slowLoadSeconds.
    slowLoadBytesPerSecond: 50000000
    slowLoadSeconds: 900
    # How long a start may stay in one phase. Pulling the image and warming up get ten minutes more.
    stuckStartFor: 20m
    # How long replicas may differ while none is starting.
    revisionMismatchFor: 30m
  dashboard:
    enabled: true
    # Labels by which Grafana's sidecar finds the ConfigMap.
    labels:
      grafana_dashboard: "1"

# null leaves the number to an autoscaler of your own. autoscaling.enabled leaves it to KEDA.
replicas: 1
# Pods for each replica. More than 1 needs LeaderWorkerSet 0.9 or newer (for older ones, see docs/multi-node.md),
# and makes each pod a pipeline stage whose server.gpus are tensor parallel.
nodes: 1
# A Deployment's strategy: the default rolling update needs a spare GPU; without one, use {type: Recreate}.
# With several nodes, the LeaderWorkerSet's rolloutStrategy.
strategy: {}

# Together these meet Pod Security `restricted`. No UID is fixed: the images have one, and any other works.
podSecurityContext:
  runAsNonRoot: true
  seccompProfile:
    type: RuntimeDefault
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]

# For both containers, and for prefetch.
extraEnv: []
extraVolumes: []
extraVolumeMounts: []

# More containers in the servers' pods. The init containers run before the fetcher.
extraContainers: []
extraInitContainers: []
# More objects for the release. They are not templates: their text is kept as it is.
extraObjects: []

# The name of the objects, in place of the release's. Changing it makes them all anew.
fullnameOverride: ""
# For every object and pod. They are no part of any selector.
commonLabels: {}
podLabels: {}
podAnnotations: {}
nodeSelector: {}
tolerations: []
affinity: {}
# One without a labelSelector counts this release's pods.
topologySpreadConstraints: []
priorityClassName: ""
runtimeClassName: ""

# Do not set this. By it, the chart notices that `helm upgrade --reuse-values` gave it another version's defaults.
valuesFormat: 3
