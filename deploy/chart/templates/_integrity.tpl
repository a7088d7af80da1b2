{{/* Not empty if a model without evidence is to be refused. */}}
{{- define "modelstage.demanded" -}}
{{- with .Values.model }}{{ if or .expectDigest .signedBy (eq (toString .verify) "require") }}yes{{ end }}{{ end }}
{{- end }}

{{/*
What both containers are told, as a JSON list. These are flags because an image that is too old for them
then fails, where it would ignore a variable.
*/}}
{{- define "modelstage.verifyArgs" -}}
{{- $model := .Values.model }}
{{- /* YAML reads a bare off as false. */}}
{{- $verify := ternary "off" ($model.verify | default "") (kindIs "bool" $model.verify) }}
{{- if and $model.signers (not $model.signedBy) }}
{{- fail "model.signers are names in certificates, so model.signedBy must have their CA." }}
{{- end }}
{{- if and (eq $verify "off") (include "modelstage.demanded" .) }}
{{- fail "model.verify is off, so model.expectDigest and model.signedBy cannot be checked. Leave out one or the other." }}
{{- end }}
{{- $args := list }}
{{- with $verify }}{{ $args = append $args (printf "--verify=%s" .) }}{{ end }}
{{- with $model.expectDigest }}{{ $args = append $args (printf "--expect-digest=%s" .) }}{{ end }}
{{- range $index, $_ := $model.signedBy }}
{{- $args = append $args (printf "--signed-by=/etc/modelstage/signed-by/%d.pem" $index) }}
{{- end }}
{{- range $model.signers }}
{{- /* The kubelet would put a variable in for $(NAME), and makes one $ of two. */}}
{{- $args = append $args (printf "--signer=%s" (replace "$" "$$" .)) }}
{{- end }}
{{- toJson $args }}
{{- end }}

{{/* The fetcher's flags that choose files, as a JSON list. A server with a demand does not believe the manifest's. */}}
{{- define "modelstage.selectionArgs" -}}
{{- $given := ternary .Values.fetcher.extraArgs list (not (empty (include "modelstage.demanded" .))) }}
{{- include "modelstage.pickFlags" (list $given (list "--include" "--exclude" "--weights") (list "--ignore-index")) }}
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
