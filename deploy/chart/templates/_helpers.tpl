{{/* Short enough that Kubernetes never truncates a pod's name: the alerts match on it. */}}
{{- define "modelstage.name" -}}
{{ .Release.Name | trunc 40 | trimSuffix "-" }}
{{- end }}

{{/* Not empty if a replica is a group of pods. Their templates then have a role: leader or worker. */}}
{{- define "modelstage.grouped" -}}
{{ if gt (int .Values.nodes) 1 }}yes{{ end }}
{{- end }}

{{- define "modelstage.selectorLabels" -}}
app.kubernetes.io/name: modelstage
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
{{- /* In a group, the buffer would hold the layers of other pods. */}}
{{- if include "modelstage.grouped" . }}{{ $size = "0" }}{{ end }}
{{- mul (regexFind "^[0-9]+" $size | atoi) (ternary 1024 1 (hasSuffix "Gi" $size)) }}
{{- end }}

{{/* Every CA bundle, as YAML with one key: bundles. */}}
{{- define "modelstage.ca" -}}
{{- $bundles := .Values.s3.caBundles }}
{{- if .Values.s3.injectTrustedCA }}
{{- $bundles = append $bundles (dict "configMap" (printf "%s-trusted-ca" (include "modelstage.name" .)) "key" "ca-bundle.crt") }}
{{- end }}
{{- toYaml (dict "bundles" $bundles) }}
{{- end }}
