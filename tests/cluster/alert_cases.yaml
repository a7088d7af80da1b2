# promtool's unit tests for the rules of release `llm` in namespace `ml`. Samples are 10 s apart.
rule_files: [rules.yaml]
evaluation_interval: 10s
tests:
  - name: a load stalls only when no rank moves, and only while it is loading
    interval: 10s
    input_series:
      - {series: 'modelstage_phase{namespace="ml", pod="llm-a-stuck", endpoint="status", phase="loading"}', values: 1x60}
      - {series: 'modelstage_phase{namespace="ml", pod="llm-a-stuck", endpoint="http", phase="loading"}', values: 1x60}
      - {series: 'modelstage_load_bytes_total{namespace="ml", pod="llm-a-stuck", rank="0"}', values: 0+1000x6 6000x53}
      - {series: 'modelstage_phase{namespace="ml", pod="llm-a-moving", phase="loading"}', values: 1x60}
      - {series: 'modelstage_load_bytes_total{namespace="ml", pod="llm-a-moving", rank="0"}', values: 5x60}
      - {series: 'modelstage_load_bytes_total{namespace="ml", pod="llm-a-moving", rank="1"}', values: 0+1000x60}
      - {series: 'modelstage_phase{namespace="ml", pod="llm-a-done", phase="loading"}', values: 0x60}
      - {series: 'modelstage_load_bytes_total{namespace="ml", pod="llm-a-done", rank="0"}', values: 6000x60}
      # Another release, whose name starts with ours.
      - {series: 'modelstage_phase{namespace="ml", pod="llm-big-a-stuck", phase="loading"}', values: 1x60}
    alert_rule_test:
      - {alertname: ModelstageLoadStalled, eval_time: 2m30s, exp_alerts: []}
      - alertname: ModelstageLoadStalled
        eval_time: 3m20s
        exp_alerts:
          - exp_labels: {namespace: ml, pod: llm-a-stuck, severity: warning}
            exp_annotations:
              summary: No weights have reached ml/llm-a-stuck for two minutes.
              description: See modelstage_retries_total for the cause. The pod gives up by itself if it lasts.

  - name: a slow load adds a pod's ranks but not its two ports
    interval: 10s
    input_series:
      # 30 MB/s, which counted twice would pass.
      - {series: 'modelstage_phase{namespace="ml", pod="llm-a-slow", phase="loading"}', values: 1x60}
      - {series: 'modelstage_load_bytes_total{namespace="ml", pod="llm-a-slow", endpoint="status", rank="0"}', values: 0+3e8x60}
      - {series: 'modelstage_load_bytes_total{namespace="ml", pod="llm-a-slow", endpoint="http", rank="0"}', values: 0+3e8x60}
      - {series: 'modelstage_phase{namespace="ml", pod="llm-a-fast", phase="loading"}', values: 1x60}
      - {series: 'modelstage_load_bytes_total{namespace="ml", pod="llm-a-fast", rank="0"}', values: 0+3e8x60}
      - {series: 'modelstage_load_bytes_total{namespace="ml", pod="llm-a-fast", rank="1"}', values: 0+3e8x60}
      # A stall has its own alert.
      - {series: 'modelstage_phase{namespace="ml", pod="llm-a-stuck", phase="loading"}', values: 1x60}
      - {series: 'modelstage_load_bytes_total{namespace="ml", pod="llm-a-stuck", rank="0"}', values: 7x60}
    alert_rule_test:
      - {alertname: ModelstageLoadSlow, eval_time: 4m, exp_alerts: []}
      - alertname: ModelstageLoadSlow
        eval_time: 8m
        exp_alerts:
          - exp_labels: {namespace: ml, pod: llm-a-slow, severity: warning}
            exp_annotations:
              summary: ml/llm-a-slow loads weights at 30MB/s.
              description: Run modelstage bench from that node to see what the store can deliver.

  - name: a failed load is named by its reason until the pod serves
    interval: 10s
    input_series:
      - {series: 'modelstage_errors_total{namespace="ml", pod="llm-a-b", reason="store_unreachable"}', values: 0x5 1x54}
      - {series: 'modelstage_errors_total{namespace="ml", pod="llm-a-b", reason="shard_missing"}', values: 0x60}
      - {series: 'modelstage_phase{namespace="ml", pod="llm-a-b", phase="serving"}', values: 0x29 1x30}
    alert_rule_test:
      - {alertname: ModelstageLoadFailed, eval_time: 30s, exp_alerts: []}
      - alertname: ModelstageLoadFailed
        eval_time: 2m
        exp_alerts:
          - exp_labels: {namespace: ml, pod: llm-a-b, reason: store_unreachable, severity: critical}
            exp_annotations:
              summary: ml/llm-a-b failed with store_unreachable and is not serving.
              description: kubectl describe pod shows the message, and docs/troubleshooting.md the fix.
      - {alertname: ModelstageLoadFailed, eval_time: 6m, exp_alerts: []}

  - name: a start in an outage is told once for both ports, and for an hour
    interval: 1m
    input_series:
      - {series: 'modelstage_started_in_outage{namespace="ml", pod="llm-a-cached", endpoint="status"}', values: 0x4 1x120}
      - {series: 'modelstage_started_in_outage{namespace="ml", pod="llm-a-cached", endpoint="http"}', values: _x7 1x117}
      - {series: 'modelstage_started_in_outage{namespace="ml", pod="llm-a-usual", endpoint="status"}', values: 0x125}
    alert_rule_test:
      - {alertname: ModelstageStartedInOutage, eval_time: 3m, exp_alerts: []}
      - alertname: ModelstageStartedInOutage
        eval_time: 6m
        exp_alerts: &outage
          - exp_labels: {namespace: ml, pod: llm-a-cached, severity: warning}
            exp_annotations:
              summary: ml/llm-a-cached started from the node cache, because the store was unreachable.
              description: The store_outage event in its log has the cause. A node without the model cannot start it.
      - {alertname: ModelstageStartedInOutage, eval_time: 60m, exp_alerts: *outage}
      - {alertname: ModelstageStartedInOutage, eval_time: 70m, exp_alerts: []}

  - name: a fetcher that keeps exiting is seen without any series of its own
    interval: 10s
    input_series:
      - {series: 'kube_pod_init_container_status_restarts_total{namespace="ml", pod="llm-a-bad", container="fetcher"}', values: 0 1x5 2x53}
      - {series: 'kube_pod_init_container_status_ready{namespace="ml", pod="llm-a-bad", container="fetcher"}', values: 0x60}
      - {series: 'kube_pod_init_container_status_restarts_total{namespace="ml", pod="llm-a-mended", container="fetcher"}', values: 1x60}
      - {series: 'kube_pod_init_container_status_ready{namespace="ml", pod="llm-a-mended", container="fetcher"}', values: 0x5 1x54}
      - {series: 'kube_pod_init_container_status_restarts_total{namespace="ml", pod="llm-a-busy", container="fetcher"}', values: 0x60}
      - {series: 'kube_pod_init_container_status_ready{namespace="ml", pod="llm-a-busy", container="fetcher"}', values: 0x60}
    alert_rule_test:
      - {alertname: ModelstageFetcherFailing, eval_time: 1m, exp_alerts: []}
      - alertname: ModelstageFetcherFailing
        eval_time: 3m
        exp_alerts:
          - exp_labels: {namespace: ml, pod: llm-a-bad, container: fetcher, severity: critical}
            exp_annotations:
              summary: fetcher of ml/llm-a-bad keeps exiting.
              description: kubectl describe pod shows the message, and docs/troubleshooting.md the fix.

  - name: a server that keeps exiting is seen, and one long reload is not
    interval: 10s
    input_series:
      - {series: 'kube_pod_container_status_restarts_total{namespace="ml", pod="llm-a-bad", container="server"}', values: 0 1x5 2x53}
      - {series: 'kube_pod_container_status_ready{namespace="ml", pod="llm-a-bad", container="server"}', values: 0x60}
      - {series: 'kube_pod_container_status_restarts_total{namespace="ml", pod="llm-a-once", container="server"}', values: 4 5x59}
      - {series: 'kube_pod_container_status_ready{namespace="ml", pod="llm-a-once", container="server"}', values: 1 0x59}
      # It serves nobody.
      - {series: 'kube_pod_container_status_restarts_total{namespace="ml", pod="llm-prefetch-a", container="prefetch"}', values: 0 1x5 2x53}
      - {series: 'kube_pod_container_status_ready{namespace="ml", pod="llm-prefetch-a", container="prefetch"}', values: 0x60}
    alert_rule_test:
      - {alertname: ModelstageServerFailing, eval_time: 2m, exp_alerts: []}
      - alertname: ModelstageServerFailing
        eval_time: 5m
        exp_alerts:
          - exp_labels: {namespace: ml, pod: llm-a-bad, container: server, severity: critical}
            exp_annotations:
              summary: server of ml/llm-a-bad keeps exiting.
              description: kubectl describe pod shows the message, and docs/troubleshooting.md the fix.

  - name: a group that keeps being made again is seen, and one that has recovered is not
    interval: 10s
    input_series:
      - {series: 'kube_pod_created{namespace="ml", pod="llm-a-bad", uid="1"}', values: 1x5 stale}
      - {series: 'kube_pod_created{namespace="ml", pod="llm-a-bad", uid="2"}', values: _x6 60x5 stale}
      - {series: 'kube_pod_created{namespace="ml", pod="llm-a-bad", uid="3"}', values: _x12 120x48}
      - {series: 'kube_pod_status_ready{namespace="ml", pod="llm-a-bad", condition="true"}', values: 0x60}
      - {series: 'kube_pod_created{namespace="ml", pod="llm-a-mended"}', values: 1x5 60x5 120x48}
      - {series: 'kube_pod_status_ready{namespace="ml", pod="llm-a-mended", condition="true"}', values: 0x17 1x42}
      - {series: 'kube_pod_created{namespace="ml", pod="llm-a-once"}', values: 1x5 60x54}
    alert_rule_test:
      - {alertname: ModelstageGroupFailing, eval_time: 3m, exp_alerts: []}
      - alertname: ModelstageGroupFailing
        eval_time: 5m
        exp_alerts:
          - exp_labels: {namespace: ml, pod: llm-a-bad, severity: critical}
            exp_annotations:
              summary: ml/llm-a-bad keeps being made again.
              description: Look for the failed event in the logs of its group's earlier pods.

  - name: revisions may differ for the length of a rollout, and between models
    interval: 1m
    input_series:
      - {series: 'modelstage_model_info{namespace="ml", pod="llm-a-1", source="s3://m/x", revision="old"}', values: 1x60}
      - {series: 'modelstage_model_info{namespace="ml", pod="llm-a-2", source="s3://m/x", revision="new"}', values: 1x60}
      - {series: 'modelstage_model_info{namespace="ml", pod="llm-a-3", source="s3://m/x", revision="new"}', values: 1x60}
      - {series: 'modelstage_model_info{namespace="ml", pod="llm-a-1", source="s3://m/y", revision="same"}', values: 1x60}
      - {series: 'modelstage_model_info{namespace="ml", pod="llm-a-2", source="s3://m/y", revision="same"}', values: 1x60}
    alert_rule_test:
      - {alertname: ModelstageRevisionsDiffer, eval_time: 20m, exp_alerts: []}
      - alertname: ModelstageRevisionsDiffer
        eval_time: 35m
        exp_alerts:
          - exp_labels: {namespace: ml, source: "s3://m/x", severity: warning}
            exp_annotations:
              summary: Replicas serve 2 revisions of s3://m/x.
              description: The bucket changed between their starts. Restart the pods to align them.
