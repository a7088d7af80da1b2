# The least that runs: one container, which stages the model and then serves it.
# Set the image, the URI and the Secret (AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY, AWS_ENDPOINT_URL).
apiVersion: apps/v1
kind: Deployment
metadata:
  name: llm
spec:
  selector:
    matchLabels: {app: llm}
  template:
    metadata:
      labels: {app: llm}
    spec:
      enableServiceLinks: false  # A Service named vllm would set VLLM_PORT, which breaks vLLM.
      terminationGracePeriodSeconds: 300  # Requests under way may take all that the sleep leaves.
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: server
          image: modelstage-server:0.3.0
          args: ["s3://models/SmolLM2-135M-Instruct", "--listen=:9400"]
          lifecycle:  # Accept requests until every proxy has heard that the pod is going.
            preStop: {exec: {command: [sleep, "5"]}}
          envFrom:
            - secretRef: {name: s3-credentials}
          ports:
            - {name: http, containerPort: 8000}
            - {name: status, containerPort: 9400}
          resources:
            limits: {nvidia.com/gpu: 1, memory: 16Gi}
          startupProbe:  # An hour. modelstage itself ends a stalled load.
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            failureThreshold: 1800
            terminationGracePeriodSeconds: 30
          readinessProbe: {httpGet: {path: /health, port: http}, timeoutSeconds: 5}
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
            terminationGracePeriodSeconds: 30  # A dead engine has no answer to finish.
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: tmp, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 8Gi}}
