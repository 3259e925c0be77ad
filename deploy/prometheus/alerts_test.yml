# For `promtool test rules`. In each case the instance `bad` must fire, and no other.
rule_files: [alerts.yml]

tests:
  - name: down, but not for a restart
    interval: 1m
    input_series:
      - {series: 'up{job="slabserve",instance="bad"}', values: 1 0 0 0 0}
      - {series: 'up{job="slabserve",instance="restarted"}', values: 1 0 0 1 0}
      - {series: 'up{job="other",instance="other"}', values: 0x4}
    alert_rule_test:
      - alertname: SlabserveDown
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, job: slabserve, instance: bad}
            exp_annotations: {summary: bad does not answer scrapes.}

  - name: stalled, but not when idle
    interval: 1m
    input_series:
      - {series: 'slabserve_requests_running{instance="bad"}', values: 0x5}
      - {series: 'slabserve_requests_waiting{instance="bad"}', values: 3x5}
      - {series: 'slabserve_steps_total{instance="bad"}', values: 70x5}
      - {series: 'slabserve_requests_running{instance="idle"}', values: 0x5}
      - {series: 'slabserve_requests_waiting{instance="idle"}', values: 0x5}
      - {series: 'slabserve_steps_total{instance="idle"}', values: 70x5}
      - {series: 'slabserve_requests_running{instance="busy"}', values: 3x5}
      - {series: 'slabserve_requests_waiting{instance="busy"}', values: 3x5}
      - {series: 'slabserve_steps_total{instance="busy"}', values: 0+70x5}
    alert_rule_test:
      - alertname: SlabserveStalled
        eval_time: 5m
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad}
            exp_annotations: {summary: bad has requests but takes no steps. Read its log.}

  - name: failing, but not for clients' mistakes
    interval: 1m
    input_series:
      - {series: 'slabserve_requests_total{instance="bad",tenant="a",outcome="failed"}', values: 0+2x10}
      - {series: 'slabserve_requests_total{instance="bad",tenant="b",outcome="completed"}', values: 0+98x10}
      - {series: 'slabserve_requests_total{instance="good",tenant="a",outcome="failed"}', values: 0+1x10}
      - {series: 'slabserve_requests_total{instance="good",tenant="a",outcome="invalid"}', values: 0+200x10}
    alert_rule_test:
      - alertname: SlabserveFailing
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, instance: bad}
            exp_annotations: {summary: bad fails over 1% of requests. Read its log.}

  - name: rejecting a small tenant beside a large one
    interval: 1m
    input_series:
      - {series: 'slabserve_requests_total{instance="bad",tenant="small",outcome="rejected"}', values: 0+1x15}
      - {series: 'slabserve_requests_total{instance="bad",tenant="small",outcome="completed"}', values: 0+9x15}
      - {series: 'slabserve_requests_total{instance="bad",tenant="large",outcome="rejected"}', values: 0+1x15}
      - {series: 'slabserve_requests_total{instance="bad",tenant="large",outcome="completed"}', values: 0+900x15}
    alert_rule_test:
      - alertname: SlabserveRejecting
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad, tenant: small}
            exp_annotations:
              summary: >-
                bad turns away over 5% of the requests of small.
                Check /health, the queue and the tenant's limits.

  - name: a backlog, but not a burst
    interval: 1m
    input_series:
      - {series: 'slabserve_requests_running{instance="bad"}', values: 32x12}
      - {series: 'slabserve_requests_waiting{instance="bad"}', values: 40x12}
      - {series: 'slabserve_requests_running{instance="burst"}', values: 32x12}
      - {series: 'slabserve_requests_waiting{instance="burst"}', values: 4x8 500x3}
    alert_rule_test:
      - alertname: SlabserveBacklog
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations: {summary: bad has more requests waiting than running. Add a replica.}

  - name: slow first tokens, but not a rare one
    interval: 1m
    input_series:
      - {series: 'slabserve_time_to_first_token_seconds_bucket{instance="bad",le="10"}', values: 0+90x15}
      - {series: 'slabserve_time_to_first_token_seconds_bucket{instance="bad",le="30"}', values: 0+100x15}
      - {series: 'slabserve_time_to_first_token_seconds_bucket{instance="bad",le="+Inf"}', values: 0+100x15}
      - {series: 'slabserve_time_to_first_token_seconds_bucket{instance="good",le="10"}', values: 0+99x15}
      - {series: 'slabserve_time_to_first_token_seconds_bucket{instance="good",le="30"}', values: 0+100x15}
      - {series: 'slabserve_time_to_first_token_seconds_bucket{instance="good",le="+Inf"}', values: 0+100x15}
    alert_rule_test:
      - alertname: SlabserveSlowFirstToken
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations: {summary: "On bad, one request in 20 waits over 10 s for a token."}

  - name: steady preemption, but not a little
    interval: 1m
    input_series:
      - {series: 'slabserve_preemptions_total{instance="bad"}', values: 0+30x15}
      - {series: 'slabserve_preemptions_total{instance="good"}', values: 0+1x15}
    alert_rule_test:
      - alertname: SlabservePoolTooSmall
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, instance: bad}
            exp_annotations:
              summary: bad keeps preempting requests. Raise --kv-memory or lower --parallel.
