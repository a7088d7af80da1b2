{{- $policy := .Values.networkPolicy }}
{{- $auto := eq (toString $policy.enabled) "auto" }}
{{- if ternary (include "modelstage.grouped" .) $policy.enabled $auto }}
{{- $servers := dict "podSelector" (dict "matchLabels" (include "modelstage.selectorLabels" . | fromYaml)) }}
{{- $test := dict "podSelector" (dict "matchLabels" (include "modelstage.selectorLabels" (merge (dict "test" true) .) | fromYaml)) }}
{{- $scrapers := $policy.scrapers | default list }}
{{- /* To anywhere, as a resolver may be on the node. OpenShift's listens on 5353. */}}
{{- $dns := list }}
{{- range $port := list 53 5353 }}
{{- $dns = concat $dns (list (dict "port" $port "protocol" "UDP") (dict "port" $port "protocol" "TCP")) }}
{{- end }}
{{- /* Policies add up, so one that nobody asked for must not open what another has closed. */}}
{{- $opens := not (and $auto (include "modelstage.isolated" .)) }}
# Probes come from the pod's own node, which no policy can shut out.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "modelstage.name" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "modelstage.labels" . | nindent 4 }}
spec:
  podSelector: {{ toJson $servers.podSelector }}
  policyTypes: [Ingress{{ if $policy.egress }}, Egress{{ end }}]
  ingress:
    # The ranks of a group choose their ports as they start.
    - from: [{{ toJson $servers }}]
    {{- if $policy.clients }}
    - from: {{ concat $policy.clients $scrapers (list $test) | toJson }}
      ports: [{port: 8000, protocol: TCP}]
    {{- with $scrapers }}
    - from: {{ toJson . }}
      ports: [{port: 9400, protocol: TCP}]
    {{- end }}
    {{- else if $opens }}
    - ports: [{port: 8000, protocol: TCP}, {port: 9400, protocol: TCP}]
    {{- end }}
    {{- if and $auto $opens (not $policy.clients) }}
    {{- /* Nobody asked to close the ports of the user's own containers. */}}
    {{- range concat (.Values.extraContainers | default list) (.Values.extraInitContainers | default list) }}
    {{- range .ports }}
    - ports: [{port: {{ int .containerPort }}, protocol: {{ .protocol | default "TCP" | quote }}}]
    {{- end }}
    {{- end }}
    {{- end }}
    {{- range $policy.extraIngress }}
    - {{ toJson . }}
    {{- end }}
  {{- with $policy.egress }}
  egress: {{- concat (list (dict "to" (list $servers)) (dict "ports" $dns)) . | toYaml | nindent 4 }}
  {{- end }}
{{- if .Values.nodeCache.prefetch.enabled }}
{{- with merge (dict "prefetch" true) . }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "modelstage.name" . }}-prefetch
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "modelstage.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "modelstage.selectorLabels" . | nindent 6 }}
  policyTypes: [Ingress{{ if $policy.egress }}, Egress{{ end }}]
  {{- with $policy.egress }}
  egress: {{- prepend . (dict "ports" $dns) | toYaml | nindent 4 }}
  {{- end }}
{{- end }}
{{- end }}
{{- end }}
