# Prometheus alert rules. The runbook in docs/operations.md has an entry for each.
groups:
  - name: denoised
    rules:
      - alert: DenoisedUnhealthy
        expr: denoised_healthy == 0 or up{job="denoised"} == 0
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has not been able to serve for 15 minutes"
      - alert: DenoisedEngineRestarted
        expr: increase(denoised_engine_restarts_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "The engine of {{ $labels.instance }} crashed or hung"
      - alert: DenoisedErrors
        expr: >
          sum by (instance) (rate(denoised_requests_total{finish_reason="error"}[10m]))
          > 0.02 * sum by (instance) (rate(denoised_requests_total[10m]))
        for: 10m
        labels: {severity: critical}
        annotations:
          summary: "Over 2% of requests fail on {{ $labels.instance }}"
      - alert: DenoisedRefusing
        expr: sum by (instance) (rate(denoised_rejections_total{cause=~"queue_full|queue_timeout"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is turning requests away"
      - alert: DenoisedSlowQueue
        expr: histogram_quantile(0.95, sum by (instance, le) (rate(denoised_queue_time_seconds_bucket[10m]))) > 30
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One request in twenty waits over 30 s on {{ $labels.instance }}"
      - alert: DenoisedPausing
        expr: avg_over_time(denoised_requests_paused[10m]) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Requests on {{ $labels.instance }} are often paused for lack of memory"
      - alert: DenoisedLowMemory
        expr: denoised_memory_bytes{kind="free"} < 256 * 1024 * 1024
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.device }} of {{ $labels.instance }} has under 256 MiB free"
      - alert: DenoisedAuditLoss
        expr: increase(denoised_audit_records_lost_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is dropping audit records"
