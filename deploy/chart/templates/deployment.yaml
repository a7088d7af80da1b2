{{- if not (include "modelstage.grouped" .) }}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "modelstage.name" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "modelstage.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicas | int }}
  # The default of ten minutes would report a large model's healthy rollout as failed.
  progressDeadlineSeconds: {{ add .Values.probes.startupSeconds 600 }}
  {{- with .Values.strategy }}
  strategy: {{- toYaml . | nindent 4 }}
  {{- end }}
  selector:
    matchLabels: {{- include "modelstage.selectorLabels" . | nindent 6 }}
  template: {{- include "modelstage.pod" . | nindent 4 }}
{{- end }}
