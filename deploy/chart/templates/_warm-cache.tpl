{{- define "modelstage.checkWarmCache" -}}
{{- $cache := .Values.warmCache }}
{{- $given := include "modelstage.usersOptions" (list . "server") | fromJson }}
{{- $demands := include "modelstage.demands" . | fromJson }}
{{- $own := get $given "--warm-cache" }}
{{- $uri := $cache.uri | default $own }}
{{- if and $own (ne $own $uri) }}
{{- fail "warmCache.uri and the server's --warm-cache flag or variable name different places. Leave out one or the other." }}
{{- else if and $cache.signKey.secret (not (and $uri (include "modelstage.publishes" .))) }}
{{- fail "warmCache.signKey is for a release that publishes. Set warmCache.uri and warmCache.readOnly: false, or leave the key out." }}
{{- else if not $uri }}
{{- else if include "modelstage.grouped" . }}
{{- fail "A warm cache needs nodes: 1, since one node cannot start again alone if the cache is broken. Leave out warmCache.uri or --warm-cache." }}
{{- else if and $demands.digest (not $demands.signature) }}
{{- fail "With model.expectDigest, a warm cache is run only if a key of model.signedBy signed it. Sign the model and set model.signedBy, or leave out warmCache.uri." }}
{{- else if and $demands.signature (include "modelstage.publishes" .) (not (or $cache.signKey.secret (get $given "--sign-key"))) }}
{{- fail "With model.signedBy, no pod would run the unsigned warm cache that this release publishes. Set warmCache.signKey.secret, or warmCache.readOnly: true." }}
{{- else if hasPrefix "/" $uri }}
{{- $mount := dict "mountPath" "" }}
{{- range include "modelstage.mounts" . | fromYamlArray }}
{{- if and (hasPrefix (clean .mountPath | printf "%s/") (clean $uri | printf "%s/")) (gt (len .mountPath) (len $mount.mountPath)) }}
{{- $mount = . }}
{{- end }}
{{- end }}
{{- if not $mount.name }}
{{- fail (printf "The warm cache %s is on no volume. Mount one there with extraVolumes and extraVolumeMounts." $uri) }}
{{- else if and $mount.readOnly (include "modelstage.publishes" .) }}
{{- fail (printf "warmCache.readOnly is false, but %s is mounted read-only. Change one or the other." $mount.mountPath) }}
{{- end }}
{{- end }}
{{- end }}

{{/* Not empty if the release publishes to its warm cache. */}}
{{- define "modelstage.publishes" -}}
{{- if eq (toString .Values.warmCache.readOnly) "false" }}yes{{ end }}
{{- end }}
