apiVersion: v1
kind: Service
metadata:
  name: {{ include "modelstage.name" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "modelstage.labels" . | nindent 4 }}
  {{- with .Values.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "modelstage.selectorLabels" . | nindent 4 }}
    {{- if include "modelstage.grouped" . }}
    app.kubernetes.io/component: leader
    {{- end }}
  ports:
    - {name: http, port: {{ .Values.service.port | int }}, targetPort: http}
