{{- if and (include "modelstage.monitored" .) .Values.monitoring.alerts.enabled }}
{{- $alerts := .Values.monitoring.alerts }}
{{- $ours := include "modelstage.series" (list . ($alerts.pods | default (include "modelstage.podPattern" .))) }}
{{- $early := "starting|listing|validating|staging|checking|booting" }}
{{- /* Under Ray or plain `vllm serve`, a healthy pod stays `staged` or `warming`. It has no such target that is down. */}}
{{- $closed := printf "up{%s, container=\"server\", endpoint=\"http\"} == 0" $ours }}
{{- $unproved := "content_mismatch|digest_.*|evidence_missing|signature_(missing|invalid|keyless)|signer_untrusted|file_unsigned" }}
{{- $describe := "kubectl describe pod shows the message, and docs/troubleshooting.md the fix." }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "modelstage.name" . | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "modelstage.labelsWith" (list . .Values.monitoring.labels) | nindent 4 }}
spec:
  groups:
    # A pod is scraped on two ports that carry the same series, so each rule takes a maximum before it adds.
    - name: modelstage
      rules:
        - {{ include "modelstage.alert" (list . "ModelstageLoadStalled" "warning"
            "No weights have reached POD for two minutes."
            "See modelstage_retries_total for the cause. The pod gives up by itself if it lasts.") | indent 10 | trim }}
          # Bytes count by whole tensors, so progress moves sooner. Ray may leave a killed rank `loading` for good.
          expr: |
            max by (namespace, pod) (modelstage_phase{ {{- $ours }}, phase="loading"}) == 1
            unless on (namespace, pod) (
              changes(modelstage_load_bytes_total{ {{- $ours -}} }[1m]) > 0
              or
              changes(modelstage_load_progress_ratio{ {{- $ours -}} }[1m]) > 0
            )
            unless on (namespace, pod) (
              modelstage_phase{ {{- $ours }}, phase="loading"} offset 1h == 1
              unless on (namespace, pod)
              changes(modelstage_load_bytes_total{ {{- $ours -}} }[1h]) > 0
            )
          for: 1m

        - {{ include "modelstage.alert" (list . "ModelstageLoadSlow" "warning"
            "POD loads weights at {{ $value | humanize }}B/s."
            "Run modelstage bench from that node to see what the store can deliver.") | indent 10 | trim }}
          # Tensor ranks are each handed the same bytes, so their rates do not add up.
          {{- $rate := printf "max by (namespace, pod) (rate(modelstage_load_bytes_total{%s}[2m]))" $ours }}
          expr: |
            {{ $rate }} > 0
            and (
              {{ $rate }} < {{ $alerts.slowLoadBytesPerSecond | int64 }}
              or
              max by (namespace, pod) (modelstage_load_expected_bytes{ {{- $ours -}} })
              / {{ $rate }} > {{ $alerts.slowLoadSeconds | int64 }}
            )
            and
            max by (namespace, pod) (modelstage_phase{ {{- $ours }}, phase="loading"}) == 1
          for: 5m

        - {{ include "modelstage.alert" (list . "ModelstageStartStuck" "critical"
            "POD is stuck in the phase {{ $labels.phase }}."
            "The server's log shows its last step. In the phase staged, kubectl describe pod shows why it has not started.") | indent 10 | trim }}
          expr: |
            max by (namespace, pod, phase) (modelstage_phase{ {{- $ours }}, phase=~"{{ $early }}|stopped"}) == 1
            or
            max by (namespace, pod, phase) (modelstage_phase{ {{- $ours }}, phase=~"staged|warming"}) == 1
            and
            max by (namespace, pod, phase) (modelstage_phase{ {{- $ours }}, phase=~"staged|warming"} offset 10m) == 1
            and on (namespace, pod)
            {{ $closed }}
          for: {{ $alerts.stuckStartFor }}

        - {{ include "modelstage.alert" (list . "ModelstageVerificationFailed" "critical"
            "POD refused its model with {{ $labels.reason }}."
            "What it read is not what was published or demanded. Find out why, even if the pod serves by now.") | indent 10 | trim }}
          expr: |
            {{- include "modelstage.recentErrors" (printf "%s, reason=~%q" $ours $unproved) | nindent 12 }}

        - {{ include "modelstage.alert" (list . "ModelstageLoadFailed" "critical"
            "POD failed with {{ $labels.reason }} and is not recovering." $describe) | indent 10 | trim }}
          # Every rank counts an error of its own, so one crash can move the counter in two minutes, but not in three.
          expr: |
            (
              {{- include "modelstage.recentErrors" (printf "%s, reason!~%q" $ours $unproved) | nindent 14 }}
            )
            and on (namespace, pod) (
              changes((sum by (namespace, pod) (max by (namespace, pod, reason) (modelstage_errors_total{ {{- $ours -}} })))[1h:1m]) > 2
              or on (namespace, pod)
              min_over_time(modelstage_phase{ {{- $ours }}, phase="failed"}[5m]) == 1
              and
              modelstage_phase{ {{- $ours }}, phase="failed"} offset 5m == 1
            )
            unless on (namespace, pod) (
              modelstage_phase{ {{- $ours }}, phase=~"serving|draining"} == 1
              or
              min_over_time(modelstage_phase{ {{- $ours }}, phase="warming"}[10m]) == 1
            )
          for: 1m

        - {{ include "modelstage.alert" (list . "ModelstageStartedInOutage" "warning"
            "POD started from the node cache, because the store was unreachable."
            "The store_outage event in its log has the cause. A node without the model cannot start it.") | indent 10 | trim }}
          # The gauge outlasts the outage, so the alert ends after an hour.
          expr: |
            max by (namespace, pod) (modelstage_started_in_outage{ {{- $ours -}} }) == 1
            unless
            max by (namespace, pod) (max_over_time(modelstage_started_in_outage{ {{- $ours -}} }[10m] offset 1h)) == 1

        # A container that has exited cannot be scraped. These three need kube-state-metrics.
        # One restart is followed by a start that may rightly take long, so each takes more than one.
        - {{ include "modelstage.alert" (list . "ModelstageFetcherFailing" "critical"
            "{{ $labels.container }} of POD keeps exiting." $describe) | indent 10 | trim }}
          expr: |
            max by (namespace, pod, container) (changes(kube_pod_init_container_status_restarts_total{ {{- $ours -}} }[1h])) > 1
            and
            max by (namespace, pod, container) (kube_pod_init_container_status_ready{ {{- $ours -}} }) == 0
          for: 2m

        - {{ include "modelstage.alert" (list . "ModelstageServerFailing" "critical"
            "{{ $labels.container }} of POD keeps exiting." $describe) | indent 10 | trim }}
          # The startup probe ends a start that never finishes, but less often than twice in an hour.
          expr: |
            (
              max by (namespace, pod, container) (changes(kube_pod_container_status_restarts_total{ {{- $ours -}} }[1h])) > 1
              or
              max by (namespace, pod, container) (changes(kube_pod_container_status_restarts_total{ {{- $ours -}} }[90m])) > 0
              and
              max by (namespace, pod, container) (max_over_time(kube_pod_container_status_ready{ {{- $ours -}} }[90m])) == 0
              and
              max by (namespace, pod, container) (kube_pod_container_status_ready{ {{- $ours -}} } offset 90m)
            )
            and
            max by (namespace, pod, container) (kube_pod_container_status_ready{ {{- $ours -}} }) == 0
            unless on (namespace, pod)
            kube_pod_deletion_timestamp{ {{- $ours -}} }
          for: 2m

        - {{ include "modelstage.alert" (list . "ModelstageGroupFailing" "critical"
            "POD keeps being made again."
            "Look for the failed event in the logs of its group's earlier pods.") | indent 10 | trim }}
          # A LeaderWorkerSet restarts no container. It makes the pods again, under the same names, as it also does
          # once for a rollout and once more for a rollback.
          expr: |
            changes((max by (namespace, pod) (kube_pod_created{ {{- $ours -}} }))[1h:30s]) > 2
            unless
            max by (namespace, pod) (kube_pod_status_ready{ {{- $ours }}, condition="true"}) == 1
          for: 2m

        {{- /* A release has one model, whose name may change with its folder. Pods of the user's choice may have many. */}}
        {{- $model := ternary "namespace" "namespace, name" (empty $alerts.pods) }}
        - {{ include "modelstage.alert" (list . "ModelstageRevisionsDiffer" "warning"
            (printf "Replicas of %s serve {{ $value }} revisions." (ternary (include "modelstage.name" .) "{{ $labels.name }}" (empty $alerts.pods)))
            "A rollout has stopped halfway, or the bucket changed between their starts. Finish it, or restart the pods.") | indent 10 | trim }}
          # A large model's rollout takes hours, so the time counts only while no pod is starting or draining.
          expr: |
            count by ({{ $model }}) (max by ({{ $model }}, revision) (modelstage_base_model_info{ {{- $ours -}} })) > 1
            unless on (namespace) (
              modelstage_phase{ {{- $ours }}, phase=~"{{ $early }}|loading|draining"} == 1
              or
              modelstage_phase{ {{- $ours }}, phase=~"staged|warming"} == 1
              and on (namespace, pod)
              {{ $closed }}
            )
          for: {{ $alerts.revisionMismatchFor }}
{{- end }}
