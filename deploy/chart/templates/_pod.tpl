{{- define "modelstage.pod" -}}
metadata:
  labels: {{- include "modelstage.labelsWith" (list . .Values.podLabels) | nindent 4 }}
  annotations: {{- merge (include "modelstage.inlineKeys" . | fromJson) .Values.podAnnotations (dict "kubectl.kubernetes.io/default-container" "server") | toYaml | nindent 4 }}
spec:
  {{- include "modelstage.podSettings" . | nindent 2 }}
  {{- range $field := list "nodeSelector" "tolerations" "affinity" "priorityClassName" "runtimeClassName" }}
  {{- with get $.Values $field }}
  {{ $field }}: {{ toJson . }}
  {{- end }}
  {{- end }}
  {{- with .Values.topologySpreadConstraints }}
  topologySpreadConstraints:
    {{- $ours := dict "labelSelector" (dict "matchLabels" (include "modelstage.selectorLabels" $ | fromYaml)) }}
    {{- range . }}
    {{- /* Without a selector, a constraint counts no pod and so does nothing. */}}
    - {{ ternary . (merge (deepCopy .) $ours) (hasKey . "labelSelector") | toJson }}
    {{- end }}
  {{- end }}
  terminationGracePeriodSeconds: {{ int .Values.terminationGracePeriodSeconds }}
  initContainers:
    {{- range .Values.extraInitContainers }}
    - {{ toJson . }}
    {{- end }}
    {{- if include "modelstage.createsCache" . }}
    - {{ include "modelstage.createCache" . | indent 6 | trim }}
    {{- end }}
    - {{ include "modelstage.fetcher" . | indent 6 | trim }}
  containers:
    - {{ include "modelstage.server" . | indent 6 | trim }}
    {{- range .Values.extraContainers }}
    - {{ toJson . }}
    {{- end }}
  volumes:
    - {name: model, emptyDir: {}}
    - {name: state, emptyDir: {}}
    - {name: tmp, emptyDir: {}}
    - name: shm
      emptyDir: {medium: Memory, sizeLimit: {{ .Values.server.shmSize }}}
    {{- if include "modelstage.headStartVolume" . }}
    - name: head-start
      emptyDir: {medium: Memory, sizeLimit: {{ .Values.headStart.size }}}
    {{- end }}
    {{- with .Values.warmCache.signKey.secret }}
    - name: sign-key
      secret:
        secretName: {{ quote . }}
        items: [{key: {{ quote $.Values.warmCache.signKey.key }}, path: key.pem}]
    {{- end }}
    {{- include "modelstage.volumes" . | nindent 4 }}
{{- end }}

{{/* What all the chart's pods have in common. A test pod reads no store, so it needs no identity. */}}
{{- define "modelstage.podSettings" -}}
# A Service named vllm would set VLLM_PORT=tcp://..., which breaks vLLM.
enableServiceLinks: false
automountServiceAccountToken: {{ and (not .test) .Values.serviceAccount.automountToken }}
{{- with and (not .test) (include "modelstage.serviceAccount" .) }}
serviceAccountName: {{ quote . }}
{{- end }}
{{- $context := deepCopy (.Values.podSecurityContext | default dict) }}
{{- if .Values.nodeCache.existingClaim }}
{{- /* Otherwise the kubelet visits every file of the cache before a pod with an fsGroup starts. */}}
{{- $context = merge $context (dict "fsGroupChangePolicy" "OnRootMismatch") }}
{{- end }}
securityContext: {{- toYaml $context | nindent 2 }}
{{- with .Values.images.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{/* The volumes that a server's pod and a prefetch pod have. */}}
{{- define "modelstage.volumes" -}}
{{- with .Values.nodeCache.existingClaim }}
- name: node-cache
  persistentVolumeClaim: {claimName: {{ quote . }}}
{{- end }}
{{- with .Values.nodeCache.hostPath }}
- name: node-cache
  hostPath: {path: {{ quote . }}, type: {{ if include "modelstage.createsCache" $ }}DirectoryOrCreate{{ else }}Directory{{ end }}}
{{- end }}
{{- with (include "modelstage.ca" . | fromYaml).bundles }}
# Naming each key makes the kubelet wait for a bundle that has not been injected yet.
- name: ca
  projected:
    sources:
      {{- range $index, $bundle := . }}
      - {{ ternary "secret" "configMap" (hasKey $bundle "secret") }}:
          name: {{ $bundle.secret | default $bundle.configMap | quote }}
          items:
            - {key: {{ quote $bundle.key }}, path: {{ $index }}.crt}
      {{- end }}
{{- end }}
{{- with .Values.model.signedBy }}
- name: signed-by
  projected:
    sources:
      {{- range $index, $trusted := . }}
      {{- if hasKey $trusted "pem" }}
      - downwardAPI:
          items:
            - path: {{ $index }}.pem
              fieldRef: {fieldPath: "metadata.annotations['modelstage/signed-by-{{ $index }}']"}
      {{- else }}
      - {{ ternary "secret" "configMap" (hasKey $trusted "secret") }}:
          name: {{ $trusted.secret | default $trusted.configMap | quote }}
          items:
            - {key: {{ quote $trusted.key }}, path: {{ $index }}.pem}
      {{- end }}
      {{- end }}
{{- end }}
{{- range .Values.extraVolumes }}
- {{ toJson . }}
{{- end }}
{{- end }}
