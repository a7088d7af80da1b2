{{/* Short enough that Kubernetes never truncates a pod's name: the alerts match on it. */}}
{{- define "modelstage.name" -}}
{{ .Release.Name | trunc 40 | trimSuffix "-" }}
{{- end }}

{{/* Not empty if a replica is a group of pods. Their templates then have a role: leader or worker. */}}
{{- define "modelstage.grouped" -}}
{{ if gt (int .Values.nodes) 1 }}yes{{ end }}
{{- end }}

{{/* Not empty if this pod's place in its group is its pipeline stage. Other flags may divide the ranks otherwise. */}}
{{- define "modelstage.isOneStage" -}}
{{- $flags := list "-pp" "--pipeline-parallel-size" "--pipeline_parallel_size" }}
{{- $size := toString (int .Values.nodes) }}
{{- range include "modelstage.pickFlags" (list .Values.server.extraArgs $flags list) | fromJsonArray }}
{{- $size = splitList "=" . | last }}
{{- end }}
{{- if and .role (eq $size (toString (int .Values.nodes))) }}yes{{ end }}
{{- end }}

{{/* Prefetch pods have a name of their own, so nothing that selects the servers finds them. */}}
{{- define "modelstage.selectorLabels" -}}
app.kubernetes.io/name: modelstage{{ if .prefetch }}-prefetch{{ end }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "modelstage.labels" -}}
{{ include "modelstage.selectorLabels" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{- define "modelstage.serviceAccount" -}}
{{- if .Values.serviceAccount.create }}
{{- .Values.serviceAccount.name | default (include "modelstage.name" .) }}
{{- else }}
{{- .Values.serviceAccount.name }}
{{- end }}
{{- end }}

{{/* Takes (list ROOT IMAGE). A colon in the last segment is a tag or a digest; before that it is a port. */}}
{{- define "modelstage.image" -}}
{{- $root := first . }}
{{- $image := last . }}
{{- with $root.Values.images.registry }}{{ trimSuffix "/" . }}/{{ end }}{{ $image }}
{{- if not (contains ":" (base $image)) }}:{{ $root.Chart.AppVersion }}{{ end }}
{{- end }}

{{/* Not empty if the monitoring resources are wanted. */}}
{{- define "modelstage.monitored" -}}
{{- $wanted := toString .Values.monitoring.enabled }}
{{- if or (eq $wanted "true") (and (eq $wanted "auto") (.Capabilities.APIVersions.Has "monitoring.coreos.com/v1")) }}yes{{ end }}
{{- end }}

{{- define "modelstage.headStartMiB" -}}
{{- $size := toString .Values.headStart.size }}
{{- mul (regexFind "^[0-9]+" $size | atoi) (ternary 1024 1 (hasSuffix "Gi" $size)) }}
{{- end }}

{{/* Takes (list ARGUMENTS OPTIONS SWITCHES). A JSON list of those flags, which take a value and take none. */}}
{{- define "modelstage.pickFlags" -}}
{{- $options := index . 1 }}
{{- $switches := index . 2 }}
{{- $args := list }}
{{- $flag := "" }}
{{- range first . }}
{{- if $flag }}
{{- $args = append $args (printf "%s=%s" $flag .) }}
{{- $flag = "" }}
{{- else if has . $options }}
{{- $flag = . }}
{{- else if or (has . $switches) (has (splitList "=" . | first) $options) }}
{{- $args = append $args . }}
{{- end }}
{{- end }}
{{- toJson $args }}
{{- end }}

{{/* Every CA bundle, as YAML with one key: bundles. */}}
{{- define "modelstage.ca" -}}
{{- $bundles := .Values.s3.caBundles }}
{{- if .Values.s3.injectTrustedCA }}
{{- $bundles = append $bundles (dict "configMap" (printf "%s-trusted-ca" (include "modelstage.name" .)) "key" "ca-bundle.crt") }}
{{- end }}
{{- toYaml (dict "bundles" $bundles) }}
{{- end }}
