{{- if and (include "modelstage.monitored" .) .Values.monitoring.alerts.enabled }}
{{- $alerts := .Values.monitoring.alerts }}
{{- $suffix := ternary "[^-]+-[^-]+" "group-[0-9]+(-[0-9]+)?" (empty (include "modelstage.grouped" .)) }}
{{- $pods := $alerts.pods | default (printf "%s-%s" (include "modelstage.name" .) $suffix) }}
{{- /* A prefetch pod's name has the shape of a server's. */}}
{{- $ours := printf "namespace=%q, pod=~%q, pod!~%q" .Release.Namespace $pods ".+-prefetch-[^-]+" }}
{{- $pod := "{{ $labels.namespace }}/{{ $labels.pod }}" }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "modelstage.name" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- merge (include "modelstage.labels" . | fromYaml) .Values.monitoring.labels | toYaml | nindent 4 }}
spec:
  groups:
    # A pod is scraped on two ports that carry the same series, so each rule takes a maximum before it adds.
    - name: modelstage
      rules:
        - alert: ModelstageLoadStalled
          expr: |
            max by (namespace, pod) (modelstage_phase{ {{- $ours }}, phase="loading"}) == 1
            unless
            max by (namespace, pod) (changes(modelstage_load_bytes_total{ {{- $ours -}} }[1m])) > 0
          for: 1m
          labels: {severity: warning}
          annotations:
            summary: No weights have reached {{ $pod }} for two minutes.
            description: See modelstage_retries_total for the cause. The pod gives up by itself if it lasts.

        - alert: ModelstageLoadSlow
          expr: |
            0 < sum by (namespace, pod) (
              max by (namespace, pod, rank) (rate(modelstage_load_bytes_total{ {{- $ours -}} }[2m]))
            ) < {{ $alerts.slowLoadBytesPerSecond | int64 }}
            and
            max by (namespace, pod) (modelstage_phase{ {{- $ours }}, phase="loading"}) == 1
          for: 5m
          labels: {severity: warning}
          annotations:
            summary: {{ printf "%s loads weights at {{ $value | humanize }}B/s." $pod | quote }}
            description: Run modelstage bench from that node to see what the store can deliver.

        - alert: ModelstageLoadFailed
          # Once the pod serves, the failure has been overcome.
          expr: |
            max by (namespace, pod, reason) (modelstage_errors_total{ {{- $ours -}} }) > 0
            unless on (namespace, pod)
            modelstage_phase{ {{- $ours }}, phase="serving"} == 1
          labels: {severity: critical}
          annotations:
            summary: {{ printf "%s failed with {{ $labels.reason }} and is not serving." $pod | quote }}
            description: kubectl describe pod shows the message, and docs/troubleshooting.md the fix.

        - alert: ModelstageStartedInOutage
          # The gauge outlasts the outage, so the alert ends after an hour.
          expr: |
            max by (namespace, pod) (modelstage_started_in_outage{ {{- $ours -}} }) == 1
            unless
            max by (namespace, pod) (max_over_time(modelstage_started_in_outage{ {{- $ours -}} }[10m] offset 1h)) == 1
          labels: {severity: warning}
          annotations:
            summary: {{ printf "%s started from the node cache, because the store was unreachable." $pod | quote }}
            description: The store_outage event in its log has the cause. A node without the model cannot start it.

        # A container that has exited cannot be scraped. These three need kube-state-metrics.
        - alert: ModelstageFetcherFailing
          expr: |
            max by (namespace, pod, container) (kube_pod_init_container_status_restarts_total{ {{- $ours -}} }) > 0
            and
            max by (namespace, pod, container) (kube_pod_init_container_status_ready{ {{- $ours -}} }) == 0
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: {{ printf "{{ $labels.container }} of %s keeps exiting." $pod | quote }}
            description: kubectl describe pod shows the message, and docs/troubleshooting.md the fix.

        - alert: ModelstageServerFailing
          # One restart is followed by a load that may rightly take long, so it takes more than one.
          expr: |
            max by (namespace, pod, container) (changes(kube_pod_container_status_restarts_total{ {{- $ours -}} }[30m])) > 1
            and
            max by (namespace, pod, container) (kube_pod_container_status_ready{ {{- $ours -}} }) == 0
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: {{ printf "{{ $labels.container }} of %s keeps exiting." $pod | quote }}
            description: kubectl describe pod shows the message, and docs/troubleshooting.md the fix.

        - alert: ModelstageGroupFailing
          # A LeaderWorkerSet restarts no container. It makes the pods again, under the same names.
          expr: |
            changes((max by (namespace, pod) (kube_pod_created{ {{- $ours -}} }))[30m:30s]) > 1
            unless
            max by (namespace, pod) (kube_pod_status_ready{ {{- $ours }}, condition="true"}) == 1
          for: 2m
          labels: {severity: critical}
          annotations:
            summary: {{ printf "%s keeps being made again." $pod | quote }}
            description: Look for the failed event in the logs of its group's earlier pods.

        - alert: ModelstageRevisionsDiffer
          expr: |
            count by (namespace, source) (
              max by (namespace, source, revision) (modelstage_model_info{ {{- $ours -}} })
            ) > 1
          for: {{ $alerts.revisionMismatchFor }}
          labels: {severity: warning}
          annotations:
            summary: {{ "Replicas serve {{ $value }} revisions of {{ $labels.source }}." | quote }}
            description: The bucket changed between their starts. Restart the pods to align them.
{{- end }}
