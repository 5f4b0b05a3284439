# Each rate has a least count beside it, so that one bad turn on a quiet day wakes nobody.
groups:
  - name: unstall
    rules:
      - alert: UnstallDown
        # Found by our metrics, whatever the scrape job is called.
        expr: up == 0 and on (job, instance) last_over_time(unstall_held_limit_bytes[1d])
        for: 15m # A stopping replica closes its ports for up to shutdown_grace.
        labels: {severity: critical}
        annotations:
          summary: "unstall at {{ $labels.instance }} cannot be scraped."

      - alert: UnstallStallRateHigh
        expr: |
          sum by (upstream, model) (increase(unstall_stalls_total[30m]))
            / sum by (upstream, model) (increase(unstall_judged_turns_total[30m])) > 0.1
          and sum by (upstream, model) (increase(unstall_stalls_total[30m])) >= 10
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} at {{ $labels.upstream }} stalls in {{ $value | humanizePercentage }} of its turns."

      - alert: UnstallRecoveryFailing
        expr: |
          sum by (upstream, model) (increase(unstall_stalls_total{outcome=~"exhausted|failed"}[30m]))
            / sum by (upstream, model) (increase(unstall_stalls_total{outcome=~"recovered|exhausted|failed"}[30m])) > 0.5
          and sum by (upstream, model) (increase(unstall_stalls_total{outcome=~"exhausted|failed"}[30m])) >= 5
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the stalls of {{ $labels.model }} at {{ $labels.upstream }} are not recovered."

      - alert: UnstallUpstreamFailing
        expr: |
          sum by (upstream) (increase(unstall_reasons_total{outcome="error", reason=~"status_5xx|upstream_.+"}[5m]))
            / sum by (upstream) (increase(unstall_turns_total[5m])) > 0.05
          and sum by (upstream) (increase(unstall_reasons_total{outcome="error", reason=~"status_5xx|upstream_.+"}[5m])) >= 5
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "The upstream {{ $labels.upstream }} fails {{ $value | humanizePercentage }} of turns."

      - alert: UnstallHoldingLimit
        expr: sum by (instance) (increase(unstall_reasons_total{reason="holding_limit"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "Turns at {{ $labels.instance }} passed a holding limit, and went without recovery."

      - alert: UnstallInternalError
        expr: sum by (instance) (increase(unstall_reasons_total{reason="internal_error"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "A fault in unstall failed a turn at {{ $labels.instance }}. Its log has a crash line."
