{{- if include "modelstage.grouped" . }}
{{- /* Before 0.9, which also brought DisaggregatedSet, our restart policy is refused and exists as an annotation. */}}
{{- $apis := .Capabilities.APIVersions }}
{{- $old := and ($apis.Has "leaderworkerset.x-k8s.io/v1") (not ($apis.Has "disaggregatedset.x-k8s.io/v1")) }}
{{- $scale := include "modelstage.scale" . | fromJson }}
{{- if $old }}
{{- $_ := set $scale.annotations "leaderworkerset.sigs.k8s.io/experimental-recreate-group-after-start" "true" }}
{{- end }}
apiVersion: leaderworkerset.x-k8s.io/v1
kind: LeaderWorkerSet
metadata:
  # Its controller makes a headless Service of this name, so it cannot be that of ours.
  name: {{ include "modelstage.name" . }}-group
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "modelstage.labels" . | nindent 4 }}
  {{- with $scale.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  {{- if hasKey $scale "replicas" }}
  replicas: {{ int $scale.replicas }}
  {{- end }}
  {{- with .Values.strategy }}
  rolloutStrategy: {{- toYaml . | nindent 4 }}
  {{- end }}
  leaderWorkerTemplate:
    size: {{ .Values.nodes | int }}
    # vLLM's nodes cannot rejoin. A group that is still staging is kept, so that a fetcher's reason stays visible.
    restartPolicy: {{ ternary "RecreateGroupOnPodRestart" "RecreateGroupAfterStart" $old }}
    leaderTemplate: {{- include "modelstage.pod" (merge (dict "role" "leader") .) | nindent 6 }}
    workerTemplate: {{- include "modelstage.pod" (merge (dict "role" "worker") .) | nindent 6 }}
{{- end }}
