{{- if .Values.autoscaling.enabled }}
{{- $scaling := .Values.autoscaling }}
{{- $prometheus := $scaling.prometheus }}
{{- $least := int $scaling.minReplicas }}
{{- $most := int $scaling.maxReplicas }}
{{- if gt $least $most }}
{{- fail (printf "autoscaling.minReplicas is above autoscaling.maxReplicas, which is %d. Raise that too." $most) }}
{{- else if not (or $least $scaling.extraTriggers) }}
{{- fail "autoscaling.minReplicas is 0, but without a pod there is no queue to start one. Add autoscaling.extraTriggers." }}
{{- end }}
{{- $ours := include "modelstage.series" (list . (include "modelstage.podPattern" .)) }}
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: {{ include "modelstage.name" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "modelstage.labels" . | nindent 4 }}
spec:
  scaleTargetRef:
    {{- if include "modelstage.grouped" . }}
    apiVersion: leaderworkerset.x-k8s.io/v1
    kind: LeaderWorkerSet
    name: {{ include "modelstage.name" . }}-group
    {{- else }}
    apiVersion: apps/v1
    kind: Deployment
    name: {{ include "modelstage.name" . | quote }}
    {{- end }}
  minReplicaCount: {{ $least }}
  maxReplicaCount: {{ $most }}
  {{- if not $least }}
  # KEDA removes the last replica by itself. Its default of five minutes could end a pod that is still loading.
  cooldownPeriod: {{ max 300 (($scaling.behavior).scaleDown).stabilizationWindowSeconds }}
  {{- end }}
  advanced:
    horizontalPodAutoscalerConfig:
      behavior: {{- toYaml $scaling.behavior | nindent 8 }}
  triggers:
    {{- range list (list "waiting" $scaling.waitingRequests) (list "running" $scaling.runningRequests) }}
    {{- if int (last .) }}
    {{- /* The maximum counts a pod once, however many jobs scrape it. */}}
    {{- $query := printf "sum(max by (pod, engine) (avg_over_time(vllm:num_requests_%s{%s}[1m])))" (first .) $ours }}
    {{- $address := $prometheus.address | trimSuffix "/" }}
    {{- $metadata := dict "serverAddress" $address "query" $query "threshold" (last . | int | toString) }}
    {{- /* Where there must be a pod, no series means that scraping is broken. As an error, that keeps the replicas. */}}
    {{- $_ := set $metadata "ignoreNullValues" (not $least | toString) }}
    - type: prometheus
      name: {{ first . }}
      metricType: AverageValue
      metadata: {{- mergeOverwrite $metadata ($prometheus.metadata | default dict) | toYaml | nindent 8 }}
      {{- with $prometheus.authenticationRef }}
      authenticationRef: {{ toJson . }}
      {{- end }}
    {{- end }}
    {{- end }}
    {{- range $scaling.extraTriggers }}
    - {{ toJson . }}
    {{- end }}
{{- end }}
