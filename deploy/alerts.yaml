# Alert rules for Prometheus. Scrape --metrics-listen of every worker and proxy,
# in jobs whose names begin with "secateur", and name this file in rule_files.
# The thresholds are starting points. alerts_test.yaml tests the rules.
groups:
  - name: secateur
    rules:
      - alert: SecateurDataLost
        # A worker finds some losses as it starts, before the first scrape, so the counter may never be seen to rise.
        expr: |
          sum by (instance, kind) (
            increase(secateur_worker_losses_total[1h]) > 0
            or secateur_worker_losses_total > 0 and on (instance) time() - process_start_time_seconds < 3600
          ) > 0
        labels: {severity: critical}
        annotations:
          summary: Stored data was lost ({{ $labels.kind }}). `replayer --verify` lists the losses.

      - alert: SecateurDown
        expr: up{job=~"secateur.*"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: A worker or proxy does not respond to scrapes.

      - alert: SecateurWorkerNotReady
        expr: secateur_worker_ready == 0
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: A worker cannot serve. Its /readyz reports the cause.

      - alert: SecateurStorageUnavailable
        expr: sum(rate(secateur_worker_requests_total{reason="unavailable"}[2m])) > 0
        for: 3m
        labels: {severity: critical}
        annotations:
          summary: A stream has no leader or takes no writes. Check the NATS nodes and their disks.

      - alert: SecateurStorageFull
        expr: sum(increase(secateur_worker_requests_total{reason="storage-full"}[10m])) > 0
        labels: {severity: critical}
        annotations:
          summary: A stream is at its limit. Raise it or shorten the retention with `secateur init`.

      - alert: SecateurRequestsFail
        expr: sum by (reason) (increase(secateur_worker_requests_total{reason=~"damaged|internal|upgrade-needed"}[10m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Requests are rejected as {{ $labels.reason }}. The workers' logs name the sessions.

      - alert: SecateurOverloaded
        expr: sum(rate(secateur_worker_requests_total{reason="overloaded"}[2m])) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Workers reject requests at their limits.

      - alert: SecateurSlow
        expr: histogram_quantile(0.99, sum by (le) (rate(secateur_worker_request_duration_seconds_bucket[5m]))) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: One request in a hundred takes over 0.1 s. Check the load and the nodes' disks.

      - alert: SecateurSnapshotsFail
        expr: sum(rate(secateur_worker_snapshots_total{result="failed"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The snapshot bucket is missing or full. Run `replayer`, or raise its limit.

      - alert: SecateurRetentionsDisagree
        expr: secateur_worker_retention_overruled == 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: The pool keeps sessions for longer than this worker's --retention.

      - alert: SecateurRoundsWithdrawn
        expr: sum(rate(secateur_worker_withdrawals_total[30m])) > 0.05 * sum(rate(secateur_worker_rounds_total[30m]))
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Over 5% of rounds are rolled back. Answers may come after the gateways' deadline.

      - alert: SecateurProxyDegraded
        expr: sum(rate(secateur_proxy_degraded_total[5m])) > 0.01 * sum(rate(secateur_proxy_requests_total[5m]))
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Over 1% of requests get no answer from the pool, so prompts grow.
