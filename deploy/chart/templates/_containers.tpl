{{/* What the containers that run modelstage have in common. */}}
{{- define "modelstage.container" -}}
imagePullPolicy: {{ .Values.images.pullPolicy }}
# modelstage writes its own reason. The log is for a crash that leaves none.
terminationMessagePolicy: FallbackToLogsOnError
securityContext: {{- toYaml .Values.securityContext | nindent 2 }}
{{- with .Values.s3.credentialsSecret }}
envFrom:
  - secretRef:
      name: {{ quote . }}
{{- end }}
{{- end }}

{{/*
Takes (list ROOT NAME), where NAME is fetcher or server. extraEnv as a JSON list, with that container's variables over
it. The server also has those of the fetcher's that it must agree with.
*/}}
{{- define "modelstage.userEnv" -}}
{{- $root := first . }}
{{- $all := $root.Values.extraEnv | default list }}
{{- if eq (last .) "server" }}
{{- range $root.Values.fetcher.extraEnv }}
{{- if regexMatch (include "modelstage.sharedVariables" $root) .name }}{{ $all = append $all . }}{{ end }}
{{- end }}
{{- end }}
{{- /* Each keeps its first place, since a later one may refer to it. */}}
{{- $names := list }}
{{- $latest := dict }}
{{- range concat $all ((get $root.Values (last .)).extraEnv | default list) }}
{{- $names = append $names .name }}
{{- $_ := set $latest .name . }}
{{- end }}
{{- $env := list }}
{{- range uniq $names }}{{ $env = append $env (get $latest .) }}{{ end }}
{{- toJson $env }}
{{- end }}

{{/*
Takes (list ROOT OURS NAME): what the chart sets for this container alone, and its name. Ours give way to any of
the user's, since server-side apply refuses a name that is listed twice.
*/}}
{{- define "modelstage.env" -}}
{{- $root := first . }}
{{- $ours := index . 1 }}
{{- if not $root.prefetch }}
{{- $ours = append $ours (dict "name" "MODELSTAGE_STATE_DIR" "value" "/var/lib/modelstage") }}
{{- end }}
{{- $ours = append $ours (dict "name" "MODELSTAGE_TIMEOUT" "value" ($root.Values.s3.timeoutSeconds | int | toString)) }}
{{- if and (not $root.prefetch) (include "modelstage.headStartVolume" $root) }}
{{- $ours = append $ours (dict "name" "MODELSTAGE_HEAD_START_DIR" "value" "/mnt/head-start") }}
{{- end }}
{{- /* A sidecar's volume and limit bound its head start. The server may have neither. */}}
{{- if and (not $root.prefetch) (or (eq (last .) "server") (not (include "modelstage.headStartVolume" $root))) }}
{{- $ours = append $ours (dict "name" "MODELSTAGE_HEAD_START" "value" (toString $root.Values.headStart.size)) }}
{{- end }}
{{- $theirs := include "modelstage.userEnv" (list $root (last .)) | fromJsonArray }}
{{- $taken := list }}
{{- range $theirs }}{{ $taken = append $taken .name }}{{ end }}
{{- range $ours }}
{{- if not (has .name $taken) }}
- {{ toJson . }}
{{- end }}
{{- end }}
{{- range $theirs }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{- define "modelstage.mounts" -}}
{{- if not .prefetch }}
- {name: state, mountPath: /var/lib/modelstage}
{{- end }}
- {name: tmp, mountPath: /tmp}
{{- if and (not .prefetch) (include "modelstage.headStartVolume" .) }}
- {name: head-start, mountPath: /mnt/head-start}
{{- end }}
{{- if include "modelstage.cached" . }}
- {name: node-cache, mountPath: /mnt/node-cache}
{{- end }}
{{- if (include "modelstage.ca" . | fromYaml).bundles }}
- {name: ca, mountPath: /etc/modelstage/ca, readOnly: true}
{{- end }}
{{- if .Values.model.signedBy }}
- {name: signed-by, mountPath: /etc/modelstage/signed-by, readOnly: true}
{{- end }}
{{- range .Values.extraVolumeMounts }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{/* Takes (list RESOURCES MIB), and adds that much memory unless they name some. */}}
{{- define "modelstage.withMemory" -}}
{{- $resources := deepCopy (first .) }}
{{- if not (or (dig "limits" "memory" "" $resources) (dig "requests" "memory" "" $resources)) }}
{{- $memory := printf "%dMi" (last .) }}
{{- $resources = merge $resources (dict "requests" (dict "memory" $memory) "limits" (dict "memory" $memory)) }}
{{- end }}
{{- toYaml $resources }}
{{- end }}

{{- define "modelstage.fetcher" -}}
{{- $sidecar := eq .Values.fetcher.mode "sidecar" }}
{{- /* Pages of a memory-backed volume count against the container that wrote them. */}}
{{- $mib := add 512 (ternary (include "modelstage.headStartMiB" .) 0 $sidecar) -}}
name: fetcher
image: {{ include "modelstage.image" (list . .Values.images.fetcher) | quote }}
{{- if .role }}
command: [sh, -c, {{ .Files.Get "files/keep_fetching.sh" | include "modelstage.literal" }}, fetcher]
{{- end }}
args:
  - {{ include "modelstage.literal" .Values.model.uri }}
  - /mnt/models
  {{- if $sidecar }}
  - --sidecar
  {{- end }}
  {{- include "modelstage.commonArgs" . | nindent 2 }}
  {{- range .Values.fetcher.extraArgs }}
  - {{ quote . }}
  {{- end }}
{{ include "modelstage.container" . }}
{{- $env := list }}
{{- if and $sidecar (include "modelstage.isOneStage" .) }}
{{- /* LeaderWorkerSet puts its variables first, also here. */}}
{{- $env = list (dict "name" "MODELSTAGE_PIPELINE_STAGE" "value" "$(LWS_WORKER_INDEX)/$(LWS_GROUP_SIZE)") }}
{{- end }}
env: {{- include "modelstage.env" (list . $env "fetcher") | nindent 2 }}
resources: {{- include "modelstage.withMemory" (list .Values.fetcher.resources $mib) | nindent 2 }}
volumeMounts:
  - {name: model, mountPath: /mnt/models}
  {{- include "modelstage.mounts" . | nindent 2 }}
{{- if $sidecar }}
restartPolicy: Always
ports:
  - {name: status, containerPort: 9400}
# This holds the server back until the model is known to be sound.
startupProbe:
  httpGet: {path: /readyz, port: 9400}
  periodSeconds: 1
  timeoutSeconds: 5
  failureThreshold: {{ .Values.probes.startupSeconds | int }}
livenessProbe:
  httpGet: {path: /healthz, port: 9400}
  periodSeconds: 20
  timeoutSeconds: 10
  failureThreshold: 6
  terminationGracePeriodSeconds: 30
{{- end }}
{{- end }}

{{/* The variable with the API key, as a JSON list of one or none. */}}
{{- define "modelstage.apiKeyEnv" -}}
{{- $key := .Values.server.apiKey }}
{{- $source := dict "secretKeyRef" (dict "name" $key.secret "key" $key.key) }}
{{- ternary list (list (dict "name" "VLLM_API_KEY" "valueFrom" $source)) (empty $key.secret) | toJson }}
{{- end }}

{{- define "modelstage.server" -}}
{{- $sidecar := eq .Values.fetcher.mode "sidecar" }}
{{- $headless := eq (.role | default "") "worker" }}
{{- /* A server that fails its probe has no answer to finish, and must not hold its GPUs for the whole grace. */}}
{{- $afterProbe := min 30 .Values.terminationGracePeriodSeconds -}}
name: server
image: {{ include "modelstage.image" (list . .Values.images.server) | quote }}
args:
  - /mnt/models
  - --port=8000
  {{- if .role }}
  # LeaderWorkerSet sets these variables, and the kubelet puts them in.
  - --nnodes=$(LWS_GROUP_SIZE)
  - --node-rank=$(LWS_WORKER_INDEX)
  - --master-addr=$(LWS_LEADER_ADDRESS)
  {{- end }}
  {{- range $kind, $size := include "modelstage.addedSizes" . | fromJson }}
  {{- if gt (int $size) 1 }}
  - --{{ $kind }}-parallel-size={{ $size }}
  {{- end }}
  {{- end }}
  {{- if $headless }}
  - --headless
  {{- end }}
  {{- if not $sidecar }}
  - --listen=:9400
  {{- end }}
  {{- with .Values.model.servedName }}
  - {{ printf "--served-model-name=%s" . | include "modelstage.literal" }}
  {{- end }}
  {{- with .Values.warmCache.uri }}
  - {{ printf "--warm-cache=%s" . | include "modelstage.literal" }}
  {{- end }}
  {{- if .Values.warmCache.signKey.secret }}
  - --sign-key=/etc/modelstage/sign-key/key.pem
  {{- end }}
  {{- with .Values.adapters.uri }}
  {{- if $.role }}
  {{- fail "adapters.uri needs nodes: 1, since only the leader would stage an adapter. Name them with --lora-modules in server.extraArgs." }}
  {{- end }}
  - {{ printf "--adapters=%s" . | include "modelstage.literal" }}
  - --adapters-size={{ $.Values.adapters.size }}
  {{- end }}
  {{- /* A server with a demand takes neither the store nor the choice of files from the fetcher's manifest. */}}
  {{- include "modelstage.commonArgs" . | nindent 2 }}
  {{- $shared := include "modelstage.sharedArgs" . | fromJsonArray }}
  {{- if (include "modelstage.demands" . | fromJson).any }}
  {{- $shared = concat $shared (include "modelstage.selectionArgs" . | fromJsonArray) }}
  {{- end }}
  {{- range concat $shared (.Values.server.extraArgs | default list) }}
  - {{ quote . }}
  {{- end }}
{{ include "modelstage.container" . }}
{{- $env := include "modelstage.apiKeyEnv" . | fromJsonArray }}
{{- if include "modelstage.publishes" . }}
{{- $env = append $env (dict "name" "MODELSTAGE_WARM_CACHE_READ_ONLY" "value" "false") }}
{{- end }}
{{- if not (include "modelstage.usersGracePeriod" .) }}
{{- $env = append $env (dict "name" "MODELSTAGE_GRACE_PERIOD" "value" (include "modelstage.gracePeriod" .)) }}
{{- end }}
env: {{- include "modelstage.env" (list . $env "server") | nindent 2 }}
resources: {{- include "modelstage.serverResources" . | nindent 2 }}
{{- with int .Values.preStopSeconds }}
# Requests keep coming until every proxy has heard that the pod is going. The built-in sleep needs Kubernetes 1.30.
lifecycle:
  preStop:
    exec: {command: [sleep, {{ quote . }}]}
{{- end }}
volumeMounts:
  - {name: model, mountPath: /mnt/models, readOnly: true}
  - {name: shm, mountPath: /dev/shm}
  {{- if .Values.warmCache.signKey.secret }}
  - {name: sign-key, mountPath: /etc/modelstage/sign-key, readOnly: true}
  {{- end }}
  {{- include "modelstage.mounts" . | nindent 2 }}
{{- if not (and $headless $sidecar) }}
ports:
  {{- if not $headless }}
  - {name: http, containerPort: 8000}
  {{- end }}
  {{- if not $sidecar }}
  - {name: status, containerPort: 9400}
  {{- end }}
{{- end }}
{{- /* A worker has no port to ask. It exits when it fails, and the leader's probes cover the group. */}}
{{- if not $headless }}
startupProbe:
  httpGet: {path: /health, port: http}
  periodSeconds: 1
  timeoutSeconds: 5
  failureThreshold: {{ .Values.probes.startupSeconds | int }}
  terminationGracePeriodSeconds: {{ $afterProbe }}
readinessProbe:
  httpGet: {path: /health, port: http}
  {{- toYaml .Values.probes.readiness | nindent 2 }}
livenessProbe:
  httpGet: {path: /health, port: http}
  {{- toYaml .Values.probes.liveness | nindent 2 }}
  terminationGracePeriodSeconds: {{ $afterProbe }}
{{- end }}
{{- end }}
