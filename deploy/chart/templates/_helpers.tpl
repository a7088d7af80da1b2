{{/*
Short enough that Kubernetes never truncates a pod's name: the alerts match on it. A longer one ends in a hash of the
whole, which keeps releases apart.
*/}}
{{- define "modelstage.name" -}}
{{- $name := .Values.fullnameOverride | default .Release.Name }}
{{- if gt (len $name) 40 }}
{{- $name = printf "%s-%s" (trunc 31 $name | trimAll "-.") (sha256sum $name | trunc 8) }}
{{- end }}
{{- $name }}
{{- end }}

{{/* The names of the servers' pods, as a regular expression. */}}
{{- define "modelstage.podPattern" -}}
{{ include "modelstage.name" . }}-{{ if include "modelstage.grouped" . }}group-[0-9]+(-[0-9]+)?{{ else }}[^-]+-[^-]+{{ end }}
{{- end }}

{{/* Takes (list ROOT PATTERN), and gives PromQL's matchers. A prefetch or test pod's name can look like a server's. */}}
{{- define "modelstage.series" -}}
{{ printf "namespace=%q, pod=~%q, pod!~%q" (first .).Release.Namespace (last .) ".+-(prefetch-[^-]+|test)" }}
{{- end }}

{{/*
The workload's `replicas` and `annotations`, as JSON. An autoscaler owns that number, but Kubernetes sets a field
that an upgrade removes to 1. So the running number is repeated while it is still Helm's. With client-side apply Helm
removes the field whoever owns it, so there an annotation says that it must stay.
*/}}
{{- define "modelstage.scale" -}}
{{- $scale := dict "annotations" dict }}
{{- if or .Values.autoscaling.enabled (kindIs "invalid" .Values.replicas) }}
{{- $name := include "modelstage.name" . }}
{{- $live := dict }}
{{- if include "modelstage.grouped" . }}
{{- $live = lookup "leaderworkerset.x-k8s.io/v1" "LeaderWorkerSet" .Release.Namespace (printf "%s-group" $name) }}
{{- else }}
{{- $live = lookup "apps/v1" "Deployment" .Release.Namespace $name }}
{{- end }}
{{- $marked := dig "metadata" "annotations" "modelstage/replicas" "" $live }}
{{- $running := dig "spec" "replicas" 1 $live | int }}
{{- range dig "metadata" "managedFields" list $live }}
{{- $owned := hasKey (dig "fieldsV1" "f:spec" dict .) "f:replicas" }}
{{- if and (hasPrefix "helm" .manager) (ne $running 1) (or $owned (and $marked (eq .operation "Update"))) }}
{{- $scale = dict "replicas" $running "annotations" (dict "modelstage/replicas" "kept") }}
{{- end }}
{{- end }}
{{- else }}
{{- $_ := set $scale "replicas" (int .Values.replicas) }}
{{- end }}
{{- toJson $scale }}
{{- end }}

{{/* Not empty if a replica is a group of pods. Their templates then have a role: leader or worker. */}}
{{- define "modelstage.grouped" -}}
{{ if gt (int .Values.nodes) 1 }}yes{{ end }}
{{- end }}

{{/* Prefetch and test pods have a name of their own, so nothing that selects the servers finds them. */}}
{{- define "modelstage.selectorLabels" -}}
app.kubernetes.io/name: modelstage{{ if .prefetch }}-prefetch{{ else if .test }}-test{{ end }}
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Takes (list ROOT LABELS). The chart's own win over those, and those over commonLabels. */}}
{{- define "modelstage.labelsWith" -}}
{{- $root := first . }}
{{- $own := include "modelstage.selectorLabels" $root | fromYaml }}
{{- $_ := set $own "app.kubernetes.io/version" $root.Chart.AppVersion }}
{{- $_ = set $own "app.kubernetes.io/managed-by" $root.Release.Service }}
{{- with $root.role }}{{ $_ = set $own "app.kubernetes.io/component" . }}{{ end }}
{{- merge $own (last . | default dict) ($root.Values.commonLabels | default dict) | toYaml }}
{{- end }}

{{- define "modelstage.labels" -}}
{{ include "modelstage.labelsWith" (list . dict) }}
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

{{/* Not empty if a sidecar fetches weights ahead. The server does that in its own memory. */}}
{{- define "modelstage.headStartVolume" -}}
{{- if and (eq .Values.fetcher.mode "sidecar") (ne (include "modelstage.headStartMiB" .) "0") }}yes{{ end }}
{{- end }}

{{/* Every CA bundle, as YAML with one key: bundles. */}}
{{- define "modelstage.ca" -}}
{{- $bundles := .Values.s3.caBundles | default list }}
{{- if .Values.s3.injectTrustedCA }}
{{- $bundles = append $bundles (dict "configMap" (printf "%s-trusted-ca" (include "modelstage.name" .)) "key" "ca-bundle.crt") }}
{{- end }}
{{- toYaml (dict "bundles" $bundles) }}
{{- end }}
