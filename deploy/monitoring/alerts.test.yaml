# promtool test rules alerts.test.yaml. Each alert has a case that fires and one that is just short of it.
rule_files: [alerts.yaml]
tests:
  - name: down
    interval: 1m
    input_series:
      - {series: 'up{job="pods", instance="a"}', values: 1x5 0x30}
      - {series: 'unstall_held_limit_bytes{job="pods", instance="a"}', values: 1x5 stale}
      - {series: 'up{job="pods", instance="not-ours"}', values: 0x35}
    alert_rule_test:
      - {alertname: UnstallDown, eval_time: 17m}
      - alertname: UnstallDown
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: critical, job: pods, instance: a}
            exp_annotations: {summary: unstall at a cannot be scraped.}

  - name: stall rate
    interval: 1m
    input_series:
      - {series: 'unstall_stalls_total{upstream="u", model="bad", outcome="recovered"}', values: 0+2x60}
      - {series: 'unstall_judged_turns_total{upstream="u", model="bad"}', values: 0+10x60}
      - {series: 'unstall_turns_total{upstream="u", model="bad", outcome="error"}', values: 0+99x60}
      - {series: 'unstall_stalls_total{upstream="u", model="good", outcome="recovered"}', values: 0+1x60}
      - {series: 'unstall_judged_turns_total{upstream="u", model="good"}', values: 0+11x60}
      - {series: 'unstall_stalls_total{upstream="u", model="quiet", outcome="recovered"}', values: 0+0.3x60}
      - {series: 'unstall_judged_turns_total{upstream="u", model="quiet"}', values: 0+0.3x60}
    alert_rule_test:
      - alertname: UnstallStallRateHigh
        eval_time: 60m
        exp_alerts:
          - exp_labels: {severity: warning, upstream: u, model: bad}
            exp_annotations: {summary: bad at u stalls in 20% of its turns.}

  - name: recovery
    interval: 1m
    input_series:
      - {series: 'unstall_stalls_total{upstream="u", model="bad", outcome="recovered"}', values: 0+1x60}
      - {series: 'unstall_stalls_total{upstream="u", model="bad", outcome="exhausted"}', values: 0+2x60}
      - {series: 'unstall_stalls_total{upstream="u", model="bad", outcome="failed"}', values: 0+1x60}
      - {series: 'unstall_stalls_total{upstream="u", model="good", outcome="recovered"}', values: 0+3x60}
      - {series: 'unstall_stalls_total{upstream="u", model="good", outcome="exhausted"}', values: 0+2x60}
      - {series: 'unstall_stalls_total{upstream="u", model="good", outcome="observed"}', values: 0+9x60}
      - {series: 'unstall_stalls_total{upstream="u", model="quiet", outcome="exhausted"}', values: 0+0.1x60}
    alert_rule_test:
      - alertname: UnstallRecoveryFailing
        eval_time: 60m
        exp_alerts:
          - exp_labels: {severity: warning, upstream: u, model: bad}
            exp_annotations: {summary: 75% of the stalls of bad at u are not recovered.}

  - name: upstream
    interval: 1m
    input_series:
      - {series: 'unstall_turns_total{upstream="u", outcome="error"}', values: 0+100x40}
      - {series: 'unstall_turns_total{upstream="busy", outcome="healthy"}', values: 0+9999x40}
      - {series: 'unstall_reasons_total{upstream="u", outcome="error", reason="status_4xx"}', values: 0+50x40}
      - {series: 'unstall_reasons_total{upstream="u", outcome="error", reason="status_5xx"}', values: 0+4x40}
      - {series: 'unstall_reasons_total{upstream="u", outcome="error", reason="upstream_unreachable"}', values: 0x20 6+6x19}
    alert_rule_test:
      - {alertname: UnstallUpstreamFailing, eval_time: 20m}
      - alertname: UnstallUpstreamFailing
        eval_time: 40m
        exp_alerts:
          - exp_labels: {severity: critical, upstream: u}
            exp_annotations: {summary: The upstream u fails 10% of turns.}

  - name: single events
    interval: 1m
    input_series:
      - {series: 'unstall_reasons_total{instance="a", outcome="failed", reason="holding_limit"}', values: 0x5 1x30}
      - {series: 'unstall_reasons_total{instance="b", outcome="error", reason="internal_error"}', values: 0x5 1x30}
    alert_rule_test:
      - alertname: UnstallHoldingLimit
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations: {summary: "Turns at a passed a holding limit, and went without recovery."}
      - alertname: UnstallInternalError
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: warning, instance: b}
            exp_annotations: {summary: A fault in unstall failed a turn at b. Its log has a crash line.}
      - {alertname: UnstallHoldingLimit, eval_time: 30m}
      - {alertname: UnstallInternalError, eval_time: 30m}
