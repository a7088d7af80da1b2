{{/* A number among the user's own limits wins over server.gpus. */}}
{{- define "modelstage.gpus" -}}
{{ dig "limits" .Values.server.gpuResource .Values.server.gpus (.Values.server.resources | default dict) | int }}
{{- end }}

{{/*
The parallel sizes that the chart adds to server.extraArgs, as a JSON object, so that each GPU has one rank. What the
user's sizes leave is tensor parallel within a pod, and pipeline parallel across pods.
*/}}
{{- define "modelstage.addedSizes" -}}
{{- $given := include "modelstage.vllmFlags" . | fromJson }}
{{- $nodes := int .Values.nodes }}
{{- $gpus := include "modelstage.gpus" . | int }}
{{- $total := mul $nodes (max 1 $gpus) }}
{{- $ray := has "ray" (list $given.backend $given.dataBackend) }}
{{- $added := dict }}
{{- if and (gt $nodes 1) (or $ray (pick $given "node-rank" "headless") (ne (dig "nnodes" $nodes $given | int) $nodes)) }}
{{- fail "With nodes above 1, the chart gives each pod its place in the group. Remove --nnodes, --node-rank, --headless and Ray's backends from server.extraArgs." }}
{{- end }}
{{- /* With Ray or the user's own --nnodes, some ranks run in pods that the chart does not know. */}}
{{- if or (gt $nodes 1) (and $gpus (not $ray) (eq (dig "nnodes" "1" $given) "1")) }}
{{- $sizes := pick $given "tensor" "pipeline" "context" "data" }}
{{- if and (eq $nodes 1) (or $given.localData $given.dataRank) }}
{{- $_ := set $sizes "data" ($given.localData | default "1") }}
{{- end }}
{{- $ranks := 1 }}
{{- range $sizes }}
{{- if not (regexMatch "^[1-9][0-9]*$" .) }}
{{- fail (printf "server.extraArgs has the parallel size %q, so the chart cannot give each GPU a rank. Write a number above 0." .) }}
{{- end }}
{{- $ranks = mul $ranks (atoi .) }}
{{- end }}
{{- if and (hasKey $given "config") (lt $ranks $total) }}
{{- fail (printf "The chart cannot read the file of --config, so it cannot tell how to use %d GPUs or pods. Repeat the parallel sizes in server.extraArgs, for example --tensor-parallel-size=%d." $total $total) }}
{{- end }}
{{- /* Without GPUs, a pod may have any number of ranks. */}}
{{- $left := div $total (ternary $ranks (dig "data" 1 $sizes | int) (gt $gpus 0)) | max 1 }}
{{- if not $sizes.tensor }}
{{- $tensor := 1 }}
{{- range untilStep 1 (add1 $gpus | int) 1 }}
{{- if not (or (mod $gpus .) (mod $left .)) }}{{ $tensor = . }}{{ end }}
{{- end }}
{{- $_ := set $added "tensor" (ternary $left $tensor (and (gt $gpus 0) (hasKey $sizes "pipeline"))) }}
{{- $left = div $left $added.tensor }}
{{- end }}
{{- if and (gt $nodes 1) (not $sizes.pipeline) }}
{{- $_ := set $added "pipeline" $left }}
{{- end }}
{{- $all := mul $ranks ($added.tensor | default 1) ($added.pipeline | default 1) }}
{{- if and $gpus (ne $all $total) }}
{{- fail (printf "The parallel sizes in server.extraArgs make %d ranks, but server.gpus times nodes is %d. Change one or the other." $ranks $total) }}
{{- else if mod $all $nodes }}
{{- fail (printf "The parallel sizes in server.extraArgs make %d ranks, which %d nodes cannot share evenly. Change one or the other." $ranks $nodes) }}
{{- end }}
{{- end }}
{{- toJson $added }}
{{- end }}

{{/* Not empty if this pod's place in its group is its pipeline stage. Other flags may divide the ranks otherwise. */}}
{{- define "modelstage.isOneStage" -}}
{{- $sizes := merge (include "modelstage.vllmFlags" . | fromJson) (include "modelstage.addedSizes" . | fromJson) }}
{{- if and .role (eq (int $sizes.pipeline) (int .Values.nodes)) (eq (dig "data" "1" $sizes) "1") }}yes{{ end }}
{{- end }}

{{/* A quantity of Kubernetes as a plain number. */}}
{{- define "modelstage.quantity" -}}
{{- $units := dict "m" 1e-3 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 }}
{{- $unit := regexFind "[a-zA-Z]+$" (toString .) }}
{{- mulf (toString . | trimSuffix $unit) (get $units $unit | default 1) }}
{{- end }}

{{/*
Each rank has a busy core and about 3 GiB for vLLM. The pod's reader takes up to 5 GiB, and about 20 cores for
100 Gbit/s over TLS. So each of several GPUs gets the cores for its eighth of such a link.
*/}}
{{- define "modelstage.serverResources" -}}
{{- $resources := deepCopy (.Values.server.resources | default dict) }}
{{- $gpus := include "modelstage.gpus" . | int }}
{{- $mib := ternary (mul (add 8 (mul $gpus 6)) 1024) 8192 (gt $gpus 1) }}
{{- if eq .Values.fetcher.mode "init" }}{{ $mib = add $mib (include "modelstage.headStartMiB" .) }}{{ end }}
{{- $memory := ternary (printf "%dMi" $mib) (printf "%dGi" (div $mib 1024)) (ne (mod $mib 1024) 0) }}
{{- $auto := dict "cpu" (ternary (mul $gpus 4) 2 (gt $gpus 1) | toString) "memory" $memory }}
{{- range $name, $wanted := $auto }}
{{- if eq (dig "requests" $name "" $resources | toString) "auto" }}
{{- $limit := dig "limits" $name "" $resources | default $wanted }}
{{- $lower := lt (include "modelstage.quantity" $limit | float64) (include "modelstage.quantity" $wanted | float64) }}
{{- $_ := set $resources.requests $name (ternary $limit $wanted $lower) }}
{{- end }}
{{- end }}
{{- with $gpus }}
{{- $resources = merge $resources (dict "limits" (dict $.Values.server.gpuResource .)) }}
{{- end }}
{{- /* Adapters are staged in /tmp, which is on the node's disk. */}}
{{- if and .Values.adapters.uri (not (dig "limits" "ephemeral-storage" "" $resources)) }}
{{- $resources = merge $resources (dict "requests" (dict "ephemeral-storage" .Values.adapters.size)) }}
{{- end }}
{{- toYaml $resources }}
{{- end }}
