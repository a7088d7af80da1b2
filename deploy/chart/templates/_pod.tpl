{{- define "modelstage.pod" -}}
{{- $labels := include "modelstage.labels" . | fromYaml }}
{{- with .role }}{{ $labels = set $labels "app.kubernetes.io/component" . }}{{ end -}}
metadata:
  labels: {{- merge $labels .Values.podLabels | toYaml | nindent 4 }}
  annotations: {{- merge (include "modelstage.inlineKeys" . | fromJson) .Values.podAnnotations (dict "kubectl.kubernetes.io/default-container" "server") | toYaml | nindent 4 }}
spec:
  # A Service named vllm would set VLLM_PORT=tcp://..., which breaks vLLM.
  enableServiceLinks: false
  automountServiceAccountToken: {{ .Values.serviceAccount.automountToken }}
  {{- with include "modelstage.serviceAccount" . }}
  serviceAccountName: {{ quote . }}
  {{- end }}
  securityContext: {{- toYaml .Values.podSecurityContext | nindent 4 }}
  {{- with .Values.images.pullSecrets }}
  imagePullSecrets:
    {{- range . }}
    - name: {{ quote . }}
    {{- end }}
  {{- end }}
  {{- range $field := list "nodeSelector" "tolerations" "affinity" "priorityClassName" "runtimeClassName" }}
  {{- with get $.Values $field }}
  {{ $field }}: {{ toJson . }}
  {{- end }}
  {{- end }}
  initContainers:
    - {{ include "modelstage.fetcher" . | indent 6 | trim }}
  containers:
    - {{ include "modelstage.server" . | indent 6 | trim }}
  volumes:
    - {name: model, emptyDir: {}}
    - {name: state, emptyDir: {}}
    - {name: tmp, emptyDir: {}}
    - name: shm
      emptyDir: {medium: Memory, sizeLimit: {{ .Values.server.shmSize }}}
    {{- if ne (include "modelstage.headStartMiB" .) "0" }}
    - name: head-start
      emptyDir: {medium: Memory, sizeLimit: {{ .Values.headStart.size }}}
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
