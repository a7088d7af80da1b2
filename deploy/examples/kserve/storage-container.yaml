# Once a cluster. KServe passes SRC DEST and its own S3 variables, and the fetcher takes both as they are.
apiVersion: serving.kserve.io/v1alpha1
kind: ClusterStorageContainer
metadata:
  name: modelstage
spec:
  supportedUriFormats:
    # Never s3://, which KServe's default container claims. A predictor that names no container gets any one
    # that matches, and other runtimes need whole weights.
    - prefix: s3a://
  supportsMultiModelDownload: true
  # Never localModelDownloadJob, which expects whole weights.
  workloadType: initContainer
  container:
    name: storage-initializer
    image: modelstage-fetcher:0.3.0
    resources:
      requests: {cpu: 250m, memory: 256Mi}
      limits: {cpu: "1", memory: 1Gi}
    securityContext:
      runAsNonRoot: true
      allowPrivilegeEscalation: false
      readOnlyRootFilesystem: true
      capabilities: {drop: [ALL]}
      seccompProfile: {type: RuntimeDefault}
