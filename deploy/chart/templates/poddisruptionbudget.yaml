{{- if .Values.podDisruptionBudget.enabled }}
{{- $most := .Values.podDisruptionBudget.maxUnavailable }}
{{- if and (kindIs "string" $most) (include "modelstage.grouped" .) }}
{{- fail "podDisruptionBudget.maxUnavailable would be a percentage of pods, each of which takes its group down. Give a number." }}
{{- end }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "modelstage.name" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "modelstage.labels" . | nindent 4 }}
spec:
  # Not minAvailable, which would hold up a drain for ever once there are only that many replicas.
  maxUnavailable: {{ toJson $most }}
  # Nor may a pod that cannot start hold one up.
  unhealthyPodEvictionPolicy: AlwaysAllow
  # Workers too: a group that loses one is down until its leader is ready again.
  selector:
    matchLabels: {{- include "modelstage.selectorLabels" . | nindent 6 }}
{{- end }}
