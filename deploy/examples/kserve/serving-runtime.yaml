# Once a namespace.
apiVersion: serving.kserve.io/v1alpha1
kind: ServingRuntime
metadata:
  name: modelstage
spec:
  annotations:
    prometheus.kserve.io/port: "8080"
    prometheus.kserve.io/path: /metrics
  supportedModelFormats:
    - {name: modelstage, autoSelect: true}
  containers:
    - name: kserve-container
      image: modelstage-server:0.3.0
      args: [/mnt/models, --port=8080, "--listen=:9400", "--served-model-name={{.Name}}"]
      lifecycle:  # Accept requests until every proxy has heard that the pod is going.
        preStop: {exec: {command: [sleep, "5"]}}
      ports:
        - {containerPort: 8080, protocol: TCP}
      startupProbe:  # An hour. modelstage itself ends a stalled load.
        httpGet: {path: /health, port: 8080}
        periodSeconds: 2
        failureThreshold: 1800
        terminationGracePeriodSeconds: 30
      readinessProbe: {httpGet: {path: /health, port: 8080}, timeoutSeconds: 5}
      livenessProbe:
        httpGet: {path: /health, port: 8080}
        timeoutSeconds: 10
        failureThreshold: 6
        terminationGracePeriodSeconds: 30  # A dead engine has no answer to finish.
      securityContext:
        runAsNonRoot: true
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
        seccompProfile: {type: RuntimeDefault}
      volumeMounts:
        - {name: tmp, mountPath: /tmp}
        - {name: shm, mountPath: /dev/shm}
  volumes:
    - {name: tmp, emptyDir: {}}
    - {name: shm, emptyDir: {medium: Memory, sizeLimit: 8Gi}}
