{{- if .Values.nodeCache.prefetch.enabled }}
{{- $prefetch := .Values.nodeCache.prefetch }}
{{- $nodes := pick $prefetch "nodeSelector" "affinity" }}
{{- if not (or $nodes.nodeSelector $nodes.affinity) }}
{{- /* The servers' pod affinity is about one another. */}}
{{- $nodes = dict "nodeSelector" .Values.nodeSelector "affinity" (pick (.Values.affinity | default dict) "nodeAffinity") }}
{{- end }}
{{- $others := dict "tolerations" ($prefetch.tolerations | default .Values.tolerations) "priorityClassName" $prefetch.priorityClassName }}
{{- with merge (dict "prefetch" true) . }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "modelstage.name" . }}-prefetch
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "modelstage.labels" . | nindent 4 }}
spec:
  # These pods serve nobody, and the default would fetch a new model to one node after another.
  updateStrategy:
    rollingUpdate: {maxUnavailable: 100%}
  selector:
    matchLabels: {{- include "modelstage.selectorLabels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "modelstage.labelsWith" (list . .Values.podLabels) | nindent 8 }}
      annotations: {{- merge (include "modelstage.inlineKeys" . | fromJson) .Values.podAnnotations | toYaml | nindent 8 }}
    spec:
      {{- include "modelstage.podSettings" . | nindent 6 }}
      {{- range $field, $value := merge $nodes $others }}
      {{- with $value }}
      {{ $field }}: {{ toJson . }}
      {{- end }}
      {{- end }}
      {{- if include "modelstage.createsCache" . }}
      initContainers:
        - {{ include "modelstage.createCache" . | indent 10 | trim }}
      {{- end }}
      containers:
        - {{ include "modelstage.prefetch" . | indent 10 | trim }}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- include "modelstage.volumes" . | nindent 8 }}
{{- end }}
{{- end }}
