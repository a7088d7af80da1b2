{{- if include "modelstage.grouped" . }}
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  # Its controller makes a headless Service of this name, so it cannot be that of ours.
  name: {{ include "modelstage.name" . }}-group
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "modelstage.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicas | int }}
  {{- with .Values.strategy }}
  rolloutStrategy: {{- toYaml . | nindent 4 }}
  {{- end }}
  leaderWorkerTemplate:
    size: {{ .Values.nodes | int }}
    # vLLM's nodes cannot rejoin. A group that is still staging is kept, so that a fetcher's reason stays visible.
    restartPolicy: RecreateGroupAfterStart
    leaderTemplate: {{- include "modelstage.pod" (merge (dict "role" "leader") .) | nindent 6 }}
    workerTemplate: {{- include "modelstage.pod" (merge (dict "role" "worker") .) | nindent 6 }}
{{- end }}
