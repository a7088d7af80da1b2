{{- /*
Refuses values that would give a wrong release, and renders nothing. Helm renders the deepest templates first, from
z to a, so no other template has yet failed on a missing key.
*/}}
{{- if ne (toString .Values.valuesFormat) "3" }}
{{- fail "These values have the defaults of another version of the chart, as they do after --reuse-values. Use --reset-then-reuse-values, or give your values with -f. If you set valuesFormat yourself, remove it." }}
{{- end }}
{{- /* null removes a default, and these have no meaning without one. */}}
{{- range $path := list
  "adapters.size" "preStopSeconds" "terminationGracePeriodSeconds" "ingress.paths" "httpRoute.paths"
  "autoscaling.minReplicas" "autoscaling.maxReplicas" "autoscaling.waitingRequests" "autoscaling.prometheus.address"
  "podDisruptionBudget.maxUnavailable" "networkPolicy.enabled" "monitoring.alerts.slowLoadSeconds"
  "monitoring.alerts.stuckStartFor" "nodeCache.prefetch" "warmCache.signKey.key"
}}
{{- $value := $.Values }}
{{- range splitList "." $path }}
{{- $value = index $value . }}
{{- if kindIs "invalid" $value }}
{{- fail (printf "%s is null. Give it a value, or leave the key out for its default." $path) }}
{{- end }}
{{- end }}
{{- end }}
{{- include "modelstage.checkDemands" . }}
{{- include "modelstage.checkPorts" . }}
{{- include "modelstage.checkWarmCache" . }}
