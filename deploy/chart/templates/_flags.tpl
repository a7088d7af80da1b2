{{/* An argument that reaches its container as it is. The kubelet puts a variable in for $(NAME), and makes one $ of two. */}}
{{- define "modelstage.literal" -}}
{{ replace "$" "$$" . | quote }}
{{- end }}

{{/*
The flags of vLLM in server.extraArgs that the chart acts on, as a JSON object of their values. vLLM accepts
underscores for dashes, and a flag that is cut short as long as no other begins the same way. So each row has a name,
the shortest spelling and the longest. The last flag wins.
*/}}
{{- define "modelstage.vllmFlags" -}}
{{- $flags := list
  (list "tensor" "--te" "--tensor-parallel-size")
  (list "tensor" "-t" "-tp")
  (list "pipeline" "--pi" "--pipeline-parallel-size")
  (list "pipeline" "-pp" "-pp")
  (list "data" "--data-parallel-size" "--data-parallel-size")
  (list "data" "-dp" "-dp")
  (list "localData" "--data-parallel-size-" "--data-parallel-size-local")
  (list "localData" "-dpl" "-dpl")
  (list "context" "--prefill-c" "--prefill-context-parallel-size")
  (list "context" "-pc" "-pcp")
  (list "dataRank" "--data-parallel-ra" "--data-parallel-rank")
  (list "dataRank" "-dpn" "-dpn")
  (list "dataBackend" "--data-parallel-b" "--data-parallel-backend")
  (list "dataBackend" "-dpb" "-dpb")
  (list "backend" "--distributed-e" "--distributed-executor-backend")
  (list "nnodes" "--nn" "--nnodes")
  (list "nnodes" "-n" "-n")
  (list "node-rank" "--nod" "--node-rank")
  (list "node-rank" "-r" "-r")
  (list "headless" "--hea" "--headless")
  (list "port" "--por" "--port")
  (list "host" "--ho" "--host")
  (list "uds" "--ud" "--uds")
  (list "grpc" "--grpc" "--grpc")
  (list "tls" "--ssl-cer" "--ssl-certfile")
  (list "config" "--config" "--config")
}}
{{- $found := dict }}
{{- $args := .Values.server.extraArgs | default list }}
{{- range $index, $arg := $args }}
{{- $arg = regexReplaceAll "^(-[nr])([0-9]+)$" $arg "${1}=${2}" }}
{{- $parts := splitn "=" 2 $arg }}
{{- $typed := replace "_" "-" $parts._0 }}
{{- range $flags }}
{{- if and (hasPrefix (index . 1) $typed) (hasPrefix $typed (index . 2)) }}
{{- $value := ternary (index $parts "_1") (index (append $args "") (add1 $index)) (contains "=" $arg) }}
{{- $_ := set $found (first .) (replace "$(LWS_GROUP_SIZE)" (int $.Values.nodes | toString) $value) }}
{{- end }}
{{- end }}
{{- end }}
{{- toJson $found }}
{{- end }}

{{/*
Takes (list ROOT NAME), where NAME is fetcher or server. The options of modelstage that the user gave this container
as flags or variables, as a JSON object from each flag to its value.
*/}}
{{- define "modelstage.usersOptions" -}}
{{- $root := first . }}
{{- $found := dict }}
{{- range include "modelstage.userEnv" . | fromJsonArray }}
{{- if hasPrefix "MODELSTAGE_" .name }}
{{- $flag := trimPrefix "MODELSTAGE_" .name | lower | replace "_" "-" | printf "--%s" }}
{{- $_ := set $found $flag (ternary (printf "$(%s)" .name) (.value | default "" | toString) (hasKey . "valueFrom")) }}
{{- end }}
{{- end }}
{{- $args := (get $root.Values (last .)).extraArgs | default list }}
{{- if eq (last .) "server" }}
{{- $args = concat (include "modelstage.sharedArgs" $root | fromJsonArray) $args }}
{{- end }}
{{- range $index, $arg := $args }}
{{- $parts := splitn "=" 2 $arg }}
{{- $_ := set $found $parts._0 (ternary (index $parts "_1") (index (append $args "") (add1 $index)) (contains "=" $arg)) }}
{{- end }}
{{- toJson $found }}
{{- end }}

{{/* Takes (list ARGUMENTS OPTIONS SWITCHES). A JSON list of those flags, which take a value and take none. */}}
{{- define "modelstage.pickFlags" -}}
{{- $options := index . 1 }}
{{- $switches := index . 2 }}
{{- $args := list }}
{{- $flag := "" }}
{{- range first . }}
{{- if $flag }}
{{- $args = append $args (printf "%s=%s" $flag .) }}
{{- $flag = "" }}
{{- else if has . $options }}
{{- $flag = . }}
{{- else if or (has . $switches) (has (splitList "=" . | first) $options) }}
{{- $args = append $args . }}
{{- end }}
{{- end }}
{{- toJson $args }}
{{- end }}

{{/* The fetcher's own flags that say where the store is and what the model must prove, as a JSON list. */}}
{{- define "modelstage.sharedArgs" -}}
{{- $options := list "--endpoint-url" "--region" "--addressing" "--ca-bundle" }}
{{- $options = concat $options (list "--expect-revision" "--verify" "--expect-digest" "--signed-by" "--signer") }}
{{- include "modelstage.pickFlags" (list .Values.fetcher.extraArgs $options (list "--anonymous")) }}
{{- end }}

{{/* The names of the variables that do the same or choose files, as a regular expression. No credential is among them. */}}
{{- define "modelstage.sharedVariables" -}}
^({{ join "|" (list
  "MODELSTAGE_(ENDPOINT_URL|REGION|ADDRESSING|CA_BUNDLE|ANONYMOUS)"
  "MODELSTAGE_(EXPECT_REVISION|VERIFY|EXPECT_DIGEST|SIGNED_BY|SIGNER)"
  "MODELSTAGE_(INCLUDE|EXCLUDE|WEIGHTS|IGNORE_INDEX)"
  "AWS_(ENDPOINT_URL|ENDPOINT_URL_S3|S3_ENDPOINT|REGION|DEFAULT_REGION|CA_BUNDLE|USE_FIPS_ENDPOINT|USE_DUALSTACK_ENDPOINT)"
  "S3_(ENDPOINT|USE_HTTPS|USER_VIRTUAL_BUCKET)"
) }})$
{{- end }}

{{/* The fetcher's flags that choose files, as a JSON list. */}}
{{- define "modelstage.selectionArgs" -}}
{{- include "modelstage.pickFlags" (list .Values.fetcher.extraArgs (list "--include" "--exclude" "--weights") (list "--ignore-index")) }}
{{- end }}

{{/* The probes, the Service, the network policy and the PodMonitor all expect the chart's two ports. */}}
{{- define "modelstage.checkPorts" -}}
{{- $vllm := include "modelstage.vllmFlags" . | fromJson }}
{{- if ne (dig "port" "8000" $vllm) "8000" }}
{{- fail (printf "server.extraArgs sets --port to %s, but the probes and the Service use 8000. Remove it, and set service.port." $vllm.port) }}
{{- else if or $vllm.uds (regexMatch "^(localhost|127\\..*|::1)$" (dig "host" "" $vllm)) }}
{{- fail "server.extraArgs sets --uds or a loopback --host, which the probes and the Service cannot reach. Remove it, and set networkPolicy.clients." }}
{{- else if pick $vllm "grpc" "tls" }}
{{- fail "server.extraArgs sets --grpc or --ssl-certfile, but the probes speak plain HTTP to port 8000. Remove it. For TLS, use ingress.tls or a Gateway." }}
{{- end }}
{{- $sidecar := eq .Values.fetcher.mode "sidecar" }}
{{- range $name, $reports := dict "fetcher" $sidecar "server" (not $sidecar) }}
{{- with get (include "modelstage.usersOptions" (list $ $name) | fromJson) "--listen" }}
{{- if and $reports (not (hasSuffix ":9400" .)) }}
{{- fail (printf "The %s is given --listen %s, but the chart expects its status on port 9400. Remove that flag or variable." $name .) }}
{{- else if and $sidecar (not $reports) (hasSuffix ":9400" .) }}
{{- fail "The server is given --listen on port 9400, which the sidecar has. Remove that flag or variable." }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
