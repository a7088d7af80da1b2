{{/* Not empty if there is a node cache. */}}
{{- define "modelstage.cached" -}}
{{- $cache := .Values.nodeCache }}
{{- if and $cache.existingClaim $cache.hostPath }}
{{- fail "nodeCache.existingClaim and nodeCache.hostPath are both set. Leave out one or the other." }}
{{- else if has ".." (splitList "/" ($cache.hostPath | default "")) }}
{{- fail "nodeCache.hostPath has a .. in it. Name the folder directly." }}
{{- else if or $cache.existingClaim $cache.hostPath }}yes
{{- else if or $cache.size $cache.prefetch.enabled }}
{{- fail "nodeCache.size and nodeCache.prefetch need a volume. Set nodeCache.existingClaim or nodeCache.hostPath." }}
{{- end }}
{{- end }}

{{/* Not empty if the pods make the cache's folder on the node. */}}
{{- define "modelstage.createsCache" -}}
{{- with .Values.nodeCache }}{{ if and .hostPath .createHostPath }}yes{{ end }}{{ end }}
{{- end }}

{{/*
The kubelet makes a missing hostPath with root's mode 755, and applies no fsGroup to it. This opens such a folder
to the pod's group, which its owner can do without a capability. It leaves any other folder as it is.
*/}}
{{- define "modelstage.createCache" -}}
{{- $root := dict "runAsUser" 0 "runAsNonRoot" false -}}
name: create-node-cache
image: {{ include "modelstage.image" (list . .Values.images.fetcher) | quote }}
imagePullPolicy: {{ .Values.images.pullPolicy }}
command:
  - sh
  - -ec
  - |
    if [ -n "`find /mnt/node-cache -maxdepth 0 -user 0 -perm 755 -empty`" ]; then
      chgrp {{ (.Values.podSecurityContext).fsGroup | default "`id -g`" | toJson }} /mnt/node-cache
      chmod 2770 /mnt/node-cache
    fi
terminationMessagePolicy: FallbackToLogsOnError
securityContext: {{- merge (omit (.Values.securityContext | default dict) "runAsUser" "runAsNonRoot") $root | toYaml | nindent 2 }}
resources:
  requests: {cpu: 100m, memory: 64Mi}
  limits: {cpu: 100m, memory: 64Mi}
volumeMounts:
  - {name: node-cache, mountPath: /mnt/node-cache}
{{- end }}

{{- define "modelstage.prefetch" -}}
{{- $prefetch := .Values.nodeCache.prefetch }}
{{- if not (hasPrefix "s3://" .Values.model.uri) }}
{{- fail "model.uri is a folder, which is read in place and never cached. Turn nodeCache.prefetch off." }}
{{- end }}
{{- /* Those of the fetcher's flags that say where the model is, which files it has and what it must prove. */}}
{{- $picked := include "modelstage.pickFlags" (list .Values.fetcher.extraArgs (list "--timeout" "--max-staged-size") list) | fromJsonArray }}
{{- $picked = concat $picked (include "modelstage.sharedArgs" . | fromJsonArray) (include "modelstage.selectionArgs" . | fromJsonArray) -}}
name: prefetch
image: {{ include "modelstage.image" (list . .Values.images.fetcher) | quote }}
command: [modelstage, prefetch]
args:
  {{- range prepend ($prefetch.extraModels | default list) .Values.model.uri | uniq }}
  - {{ include "modelstage.literal" . }}
  {{- end }}
  - --sidecar
  {{- include "modelstage.commonArgs" . | nindent 2 }}
  {{- range $picked }}
  - {{ quote . }}
  {{- end }}
{{ include "modelstage.container" . }}
env: {{- include "modelstage.env" (list . list "fetcher") | nindent 2 }}
resources: {{- include "modelstage.withMemory" (list ($prefetch.resources | default dict) 512) | nindent 2 }}
volumeMounts:
  {{- include "modelstage.mounts" . | nindent 2 }}
ports:
  - {name: status, containerPort: 9400}
readinessProbe:
  httpGet: {path: /readyz, port: status}
  periodSeconds: 5
  timeoutSeconds: 5
livenessProbe:
  httpGet: {path: /healthz, port: status}
  periodSeconds: 20
  timeoutSeconds: 10
  failureThreshold: 6
{{- end }}
