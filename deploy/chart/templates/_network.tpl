{{/* Not empty if somebody else's NetworkPolicy already limits who may reach a group's leader. */}}
{{- define "modelstage.isolated" -}}
{{- $labels := include "modelstage.labelsWith" (list (merge (dict "role" "leader") .) .Values.podLabels) | fromYaml }}
{{- $_ := set $labels "leaderworkerset.sigs.k8s.io/name" (printf "%s-group" (include "modelstage.name" .)) }}
{{- $_ = set $labels "leaderworkerset.sigs.k8s.io/worker-index" "0" }}
{{- $policies := list }}
{{- range (lookup "networking.k8s.io/v1" "NetworkPolicy" .Release.Namespace "").items }}
{{- $release := dig "annotations" "meta.helm.sh/release-name" "" .metadata }}
{{- if or (ne $release $.Release.Name) (ne (dig "labels" "app.kubernetes.io/name" "" .metadata) "modelstage") }}
{{- $policies = append $policies . }}
{{- end }}
{{- end }}
{{- range .Values.extraObjects }}
{{- $isHere := eq (.metadata.namespace | default $.Release.Namespace) $.Release.Namespace }}
{{- if and $isHere (eq .kind "NetworkPolicy") }}{{ $policies = append $policies . }}{{ end }}
{{- end }}
{{- range $policies }}
{{- $spec := .spec | default dict }}
{{- $selector := $spec.podSelector | default dict }}
{{- $applies := has "Ingress" ($spec.policyTypes | default (list "Ingress")) }}
{{- range $key, $value := $selector.matchLabels }}
{{- $applies = and $applies (hasKey $labels $key) (eq (get $labels $key | toString) $value) }}
{{- end }}
{{- range $selector.matchExpressions }}
{{- $found := and (hasKey $labels .key) (or (not .values) (has (get $labels .key | toString) .values)) }}
{{- $applies = and $applies (eq $found (has .operator (list "In" "Exists"))) }}
{{- end }}
{{- if $applies }}true{{ end }}
{{- end }}
{{- end }}
