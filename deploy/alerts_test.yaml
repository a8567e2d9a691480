# promtool test rules deploy/alerts_test.yaml
rule_files: [alerts.yaml]
evaluation_interval: 1m
tests:
  - name: a loss in a worker with a long uptime
    interval: 1m
    input_series:
      - {series: 'secateur_worker_losses_total{instance="w", kind="records"}', values: 0x70 1x70}
      - {series: 'process_start_time_seconds{instance="w"}', values: 0x141}
    alert_rule_test:
      - {alertname: SecateurDataLost, eval_time: 70m}
      - alertname: SecateurDataLost
        eval_time: 72m
        exp_alerts:
          - exp_labels: {severity: critical, instance: w, kind: records}
            exp_annotations:
              summary: Stored data was lost (records). `replayer --verify` lists the losses.
      - {alertname: SecateurDataLost, eval_time: 135m}

  - name: a loss found before the first scrape
    interval: 1m
    input_series:
      - {series: 'secateur_worker_losses_total{instance="w", kind="file"}', values: 1x70}
      - {series: 'process_start_time_seconds{instance="w"}', values: 0x70}
    alert_rule_test:
      - alertname: SecateurDataLost
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: critical, instance: w, kind: file}
            exp_annotations:
              summary: Stored data was lost (file). `replayer --verify` lists the losses.
      - {alertname: SecateurDataLost, eval_time: 65m}

  - name: a process that stays down
    interval: 1m
    input_series:
      - {series: 'up{job="secateur-worker"}', values: 1 0 1 0x9}
      - {series: 'up{job="other"}', values: 0x12}
    alert_rule_test:
      - {alertname: SecateurDown, eval_time: 2m}
      - alertname: SecateurDown
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, job: secateur-worker}
            exp_annotations:
              summary: A worker or proxy does not respond to scrapes.

  - name: a worker that stays unready
    interval: 1m
    input_series:
      - {series: 'secateur_worker_ready', values: 1 0 1 0x9}
    alert_rule_test:
      - {alertname: SecateurWorkerNotReady, eval_time: 1m}
      - alertname: SecateurWorkerNotReady
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: A worker cannot serve. Its /readyz reports the cause.

  - name: an election, and then an outage
    interval: 1m
    input_series:
      - {series: 'secateur_worker_requests_total{reason="unavailable"}', values: 0 0 9x9 10+9x9}
    alert_rule_test:
      - {alertname: SecateurStorageUnavailable, eval_time: 5m}
      - alertname: SecateurStorageUnavailable
        eval_time: 17m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: A stream has no leader or takes no writes. Check the NATS nodes and their disks.

  - name: a full stream
    interval: 1m
    input_series:
      - {series: 'secateur_worker_requests_total{reason="storage-full"}', values: 0x5 1x20}
    alert_rule_test:
      - {alertname: SecateurStorageFull, eval_time: 5m}
      - alertname: SecateurStorageFull
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: A stream is at its limit. Raise it or shorten the retention with `secateur init`.
      - {alertname: SecateurStorageFull, eval_time: 20m}

  - name: a damaged session
    interval: 1m
    input_series:
      - {series: 'secateur_worker_requests_total{reason="damaged"}', values: 0x5 1x9}
      - {series: 'secateur_worker_requests_total{reason="bad-request"}', values: 0+9x15}
    alert_rule_test:
      - {alertname: SecateurRequestsFail, eval_time: 5m}
      - alertname: SecateurRequestsFail
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning, reason: damaged}
            exp_annotations:
              summary: Requests are rejected as damaged. The workers' logs name the sessions.

  - name: a burst, and then overload
    interval: 1m
    input_series:
      - {series: 'secateur_worker_requests_total{reason="overloaded"}', values: 0 0 9x9 10+9x9}
    alert_rule_test:
      - {alertname: SecateurOverloaded, eval_time: 8m}
      - alertname: SecateurOverloaded
        eval_time: 19m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Workers reject requests at their limits.

  - name: rising request latency
    interval: 1m
    input_series:
      - {series: 'secateur_worker_request_duration_seconds_bucket{le="0.1"}', values: 0+100x20 2090+90x20}
      - {series: 'secateur_worker_request_duration_seconds_bucket{le="1"}', values: 0+100x41}
      - {series: 'secateur_worker_request_duration_seconds_bucket{le="+Inf"}', values: 0+100x41}
    alert_rule_test:
      - {alertname: SecateurSlow, eval_time: 20m}
      - alertname: SecateurSlow
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: One request in a hundred takes over 0.1 s. Check the load and the nodes' disks.

  - name: one failed snapshot, and then all
    interval: 1m
    input_series:
      - {series: 'secateur_worker_snapshots_total{result="failed"}', values: 0 1x15 2+1x15}
    alert_rule_test:
      - {alertname: SecateurSnapshotsFail, eval_time: 13m}
      - alertname: SecateurSnapshotsFail
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The snapshot bucket is missing or full. Run `replayer`, or raise its limit.

  - name: a worker whose retention stays overridden
    interval: 1m
    input_series:
      - {series: 'secateur_worker_retention_overruled', values: 0 1x20}
    alert_rule_test:
      - {alertname: SecateurRetentionsDisagree, eval_time: 10m}
      - alertname: SecateurRetentionsDisagree
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: The pool keeps sessions for longer than this worker's --retention.

  - name: 4% of rounds rolled back, and then 20%
    interval: 1m
    input_series:
      - {series: 'secateur_worker_withdrawals_total', values: 0+4x30 140+20x30}
      - {series: 'secateur_worker_rounds_total{side="client"}', values: 0+100x61}
    alert_rule_test:
      - {alertname: SecateurRoundsWithdrawn, eval_time: 30m}
      - alertname: SecateurRoundsWithdrawn
        eval_time: 60m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Over 5% of rounds are rolled back. Answers may come after the gateways' deadline.

  - name: 0.5% of requests degraded, and then 5%
    interval: 1m
    input_series:
      - {series: 'secateur_proxy_degraded_total', values: 0+5x15 125+50x15}
      - {series: 'secateur_proxy_requests_total{reason="warm"}', values: 0+1000x31}
    alert_rule_test:
      - {alertname: SecateurProxyDegraded, eval_time: 15m}
      - alertname: SecateurProxyDegraded
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Over 1% of requests get no answer from the pool, so prompts grow.
