{{- if not (include "modelstage.grouped" .) }}
{{- $scale := include "modelstage.scale" . | fromJson }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "modelstage.name" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "modelstage.labels" . | nindent 4 }}
  {{- with $scale.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  {{- if hasKey $scale "replicas" }}
  replicas: {{ int $scale.replicas }}
  {{- end }}
  # The default of ten minutes would report a large model's healthy rollout as failed. Before the startup
  # probe begins, an old pod may have to drain, a node to be made, and vLLM's image to be pulled.
  progressDeadlineSeconds: {{ add .Values.probes.startupSeconds .Values.terminationGracePeriodSeconds 1200 }}
  {{- with .Values.strategy }}
  strategy: {{- toYaml . | nindent 4 }}
  {{- end }}
  selector:
    matchLabels: {{- include "modelstage.selectorLabels" . | nindent 6 }}
  template: {{- include "modelstage.pod" . | nindent 4 }}
{{- end }}
