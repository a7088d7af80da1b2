{{- with merge (dict "test" true) . }}
{{- $key := include "modelstage.apiKeyEnv" . | fromJsonArray }}
{{- range include "modelstage.userEnv" (list . "server") | fromJsonArray }}
{{- if eq .name "VLLM_API_KEY" }}{{ $key = list . }}{{ end }}
{{- end }}
apiVersion: v1
kind: Pod
metadata:
  name: {{ include "modelstage.name" . }}-test
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "modelstage.labels" . | nindent 4 }}
  annotations:
    {{- /* They may be what keeps a service mesh's sidecar out, which would never end. */}}
    {{- with .Values.podAnnotations }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
    helm.sh/hook: test
    # It stays until the next test, so that --logs finds it.
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  restartPolicy: Never
  {{- include "modelstage.podSettings" . | nindent 2 }}
  {{- range $field := list "nodeSelector" "tolerations" }}
  {{- with get $.Values $field }}
  {{ $field }}: {{ toJson . }}
  {{- end }}
  {{- end }}
  containers:
    - name: test
      image: {{ include "modelstage.image" (list . .Values.images.fetcher) | quote }}
      imagePullPolicy: {{ .Values.images.pullPolicy }}
      command: [python3, -c, {{ .Files.Get "files/ask.py" | toJson }}]
      args:
        - http://{{ include "modelstage.name" . }}:{{ .Values.service.port | int }}
      {{- with $key }}
      env: {{ toJson . }}
      {{- end }}
      terminationMessagePolicy: FallbackToLogsOnError
      securityContext: {{- toYaml .Values.securityContext | nindent 8 }}
      resources:
        requests: {cpu: 100m, memory: 64Mi}
        limits: {cpu: 500m, memory: 64Mi}
{{- end }}
