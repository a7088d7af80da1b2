{{/* Not empty if somebody else's NetworkPolicy already limits who may reach a group's leader. */}}
{{- define "modelstage.isolated" -}}
{{- $labels := include "modelstage.labelsWith" (list (merge (dict "role" "leader") .) .Values.podLabels) | fromYaml }}
{{- range (lookup "networking.k8s.io/v1" "NetworkPolicy" .Release.Namespace "").items }}
{{- $applies := and (has "Ingress" .spec.policyTypes) (ne .metadata.name (include "modelstage.name" $)) }}
{{- range $key, $value := dig "podSelector" "matchLabels" dict .spec }}
{{- $applies = and $applies (hasKey $labels $key) (eq (get $labels $key | toString) $value) }}
{{- end }}
{{- range dig "podSelector" "matchExpressions" list .spec }}
{{- $found := and (hasKey $labels .key) (or (not .values) (has (get $labels .key | toString) .values)) }}
{{- $applies = and $applies (eq $found (has .operator (list "In" "Exists"))) }}
{{- end }}
{{- if $applies }}true{{ end }}
{{- end }}
{{- end }}
