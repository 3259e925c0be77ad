groups:
  - name: slabserve
    rules:
      - alert: SlabserveDown
        expr: up{job="slabserve"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes."

      - alert: SlabserveStalled
        expr: >-
          sum without (model) (slabserve_requests_running)
          + sum without (model) (slabserve_requests_waiting) > 0
          and sum without (model) (rate(slabserve_steps_total[2m])) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has requests but takes no steps. Read its log."

      - alert: SlabserveFailing
        expr: >-
          sum without (tenant, outcome) (rate(slabserve_requests_total{outcome="failed"}[5m]))
          / sum without (tenant, outcome) (rate(slabserve_requests_total[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} fails over 1% of requests. Read its log."

      - alert: SlabserveRejecting
        expr: >-
          sum without (model, outcome) (rate(slabserve_requests_total{outcome="rejected"}[5m]))
          / sum without (model, outcome) (rate(slabserve_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.instance }} turns away over 5% of the requests of
            {{ or $labels.tenant "all tenants" }}.
            Check /health, the queue and the tenant's limits.

      - alert: SlabserveBacklog
        expr: slabserve_requests_waiting > slabserve_requests_running
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has more requests waiting than running. Add a replica."

      - alert: SlabserveSlowFirstToken
        expr: >-
          histogram_quantile(0.95,
            sum without (tenant) (rate(slabserve_time_to_first_token_seconds_bucket[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "On {{ $labels.instance }}, one request in 20 waits over 10 s for a token."

      - alert: SlabservePoolTooSmall
        expr: rate(slabserve_preemptions_total[5m]) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.instance }} keeps preempting requests.
            Raise --kv-memory or lower --parallel.
