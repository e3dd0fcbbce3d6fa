groups:
  - name: mmstitch
    rules:
      - alert: MmstitchDown
        expr: absent(mmstitch_ready{component="gateway"} == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No gateway is ready. Its /readyz says why.

      - alert: MmstitchRequestsFail
        expr: |
          sum(rate(mmstitch_requests_total{component="gateway", outcome=~"internal|unavailable|incompatible|backend_failed|deadline_exceeded"}[5m]))
            / sum(rate(mmstitch_requests_total{component="gateway"}[5m])) > 0.02
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests fail through no fault of their own."

      - alert: MmstitchOverloaded
        expr: sum by (limit) (rate(mmstitch_refusals_total[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Work is refused at --{{ $labels.limit }}. Add replicas, or raise it.

      - alert: MmstitchQueueFilling
        expr: avg_over_time(mmstitch_queue_tokens[5m]) / mmstitch_queue_tokens_limit > 0.75
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The queue of the encoder {{ $labels.instance }} is nearly full.

      - alert: MmstitchRedisFails
        expr: sum(rate(mmstitch_redis_errors_total[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The encoders cannot use Redis, so images are being encoded again.

      - alert: MmstitchStoreFails
        expr: sum(rate(mmstitch_store_errors_total[5m])) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The encoders cannot use the store, so images that Redis lacks are being encoded again.

      - alert: MmstitchCorruptEntries
        expr: sum(increase(mmstitch_corrupt_entries_total[30m])) > 0
        labels: {severity: warning}
        annotations:
          summary: Entries in Redis or the store fail their checks. They are replaced, but something damages them.

      - alert: MmstitchFailovers
        expr: sum by (peer) (rate(mmstitch_failovers_total[5m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Calls keep going past a {{ $labels.peer }} that is down, hung or full.

      - alert: MmstitchConnectorMisses
        expr: sum(rate(mmstitch_inline_repeats_total[5m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: vLLM does not find its entries. Its Redis may be another, or too small.

      - alert: MmstitchPromptsDiffer
        expr: max by (probe) (mmstitch_prompt_mismatches) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: vLLM tokenizes the {{ $labels.probe }} probe otherwise. The gateway's log names the flag to set.

      - alert: MmstitchTaskFails
        expr: sum by (task) (mmstitch_task_failures_total) > 0
        labels: {severity: warning}
        annotations:
          summary: The background task "{{ $labels.task }}" has raised. Its service's log has the traceback.
