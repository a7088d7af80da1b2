{{/* What the server must prove, whether by the values under `model` or by a flag or variable of the user's. As JSON. */}}
{{- define "modelstage.demands" -}}
{{- $given := include "modelstage.usersOptions" (list . "server") | fromJson }}
{{- $model := .Values.model }}
{{- $demands := dict "digest" (or $model.expectDigest (get $given "--expect-digest")) }}
{{- $_ := set $demands "signature" (or $model.signedBy (get $given "--signed-by")) }}
{{- $_ = set $demands "any" (or $demands.digest $demands.signature (has "require" (list $model.verify (get $given "--verify" | lower)))) }}
{{- toJson $demands }}
{{- end }}

{{/* YAML reads a bare off as false. */}}
{{- define "modelstage.verify" -}}
{{ ternary "off" (.Values.model.verify | default "") (kindIs "bool" .Values.model.verify) }}
{{- end }}

{{/* An empty demand is most likely a variable that was not set, and must not turn the check off. */}}
{{- define "modelstage.checkDemands" -}}
{{- $model := .Values.model }}
{{- $flags := dict "expectRevision" "--expect-revision" "verify" "--verify" "expectDigest" "--expect-digest" "signedBy" "--signed-by" "signers" "--signer" }}
{{- range $name := list "fetcher" "server" }}
{{- $given := include "modelstage.usersOptions" (list $ $name) | fromJson }}
{{- range $key, $flag := $flags }}
{{- $value := ternary (include "modelstage.verify" $) (get $model $key) (eq $key "verify") }}
{{- $theirs := get $given $flag | trim }}
{{- if and (hasKey $model $key) (not (and $value (toString $value | trim))) }}
{{- fail (printf "model.%s is empty, so it would demand nothing. Give it a value, or leave the key out." $key) }}
{{- else if and (hasKey $given $flag) (not $theirs) }}
{{- fail (printf "The %s is given an empty %s in extraArgs or extraEnv, which would demand nothing. Give it a value, or leave it out." $name $flag) }}
{{- else if and $value $theirs (kindIs "string" $value) (ne (lower $value) (lower $theirs)) }}
{{- fail (printf "model.%s differs from the %s that the %s is given in extraArgs or extraEnv. Leave out one or the other." $key $flag $name) }}
{{- end }}
{{- end }}
{{- end }}
{{- if and (hasKey .Values.server.apiKey "secret") (not .Values.server.apiKey.secret) }}
{{- fail "server.apiKey.secret is empty, so the API would be open. Name a Secret, or leave the key out." }}
{{- else if and $model.signers (not $model.signedBy) }}
{{- fail "model.signers are names in certificates, so model.signedBy must have their CA." }}
{{- else if and (eq (include "modelstage.verify" .) "off") (or $model.expectDigest $model.signedBy) }}
{{- fail "model.verify is off, so model.expectDigest and model.signedBy cannot be checked. Leave out one or the other." }}
{{- end }}
{{- end }}

{{/* What the fetcher, the server and prefetch are all told about the store, the node cache and the demands. */}}
{{- define "modelstage.commonArgs" -}}
{{- $model := .Values.model }}
{{- $s3 := .Values.s3 }}
{{- $values := dict "endpoint-url" $s3.endpoint "region" $s3.region "addressing" $s3.addressing }}
{{- $values = merge $values (dict "expect-revision" $model.expectRevision "verify" (include "modelstage.verify" .) "expect-digest" $model.expectDigest) }}
{{- if include "modelstage.cached" . }}
{{- $values = merge $values (dict "node-cache" "/mnt/node-cache" "node-cache-size" .Values.nodeCache.size) }}
{{- end }}
{{- range $flag, $value := $values }}
{{- with $value }}
- {{ printf "--%s=%s" $flag . | include "modelstage.literal" }}
{{- end }}
{{- end }}
{{- if $s3.anonymous }}
- --anonymous
{{- end }}
{{- range $index, $_ := (include "modelstage.ca" . | fromYaml).bundles }}
- --ca-bundle=/etc/modelstage/ca/{{ $index }}.crt
{{- end }}
{{- range $index, $_ := $model.signedBy }}
- --signed-by=/etc/modelstage/signed-by/{{ $index }}.pem
{{- end }}
{{- range $model.signers }}
- {{ printf "--signer=%s" . | include "modelstage.literal" }}
{{- end }}
{{- end }}

{{/*
Each pem of model.signedBy as an annotation, in JSON. As part of the pod's template, a new key replaces the
pods, and an old pod keeps its own until then.
*/}}
{{- define "modelstage.inlineKeys" -}}
{{- $annotations := dict }}
{{- range $index, $trusted := .Values.model.signedBy }}
{{- if hasKey $trusted "pem" }}
{{- /* Not in the schema, whose message would repeat the text. */}}
{{- if contains "PRIVATE KEY" $trusted.pem }}
{{- fail (printf "model.signedBy[%d].pem holds a private key. Give its public key: openssl pkey -in key.pem -pubout" $index) }}
{{- else if not (contains "-----BEGIN " $trusted.pem) }}
{{- fail (printf "model.signedBy[%d].pem is not PEM text. To read it from a file, use --set-file." $index) }}
{{- end }}
{{- $_ := set $annotations (printf "modelstage/signed-by-%d" $index) $trusted.pem }}
{{- end }}
{{- end }}
{{- toJson $annotations }}
{{- end }}
