# promtool test rules tests/deploy/rules/*.yml
# A check without `exp_alerts` asserts that the alert is not firing.
rule_files: [../../../deploy/prometheus/rules.yml]
evaluation_interval: 5s

tests:
  - name: the verdict never says yes without evidence
    interval: 5s
    input_series:
      - {series: polybus_health_level, values: 0 0 0 1 2 3 4 0 stale}
      - {series: polybus_followed_not_live, values: 0 0 1 0 2 0 0 0 stale}
      - {series: 'polybus_coverage_markets{kind="live"}', values: 9 8 9 9 4 9 0 0 stale}
      - {series: 'polybus_coverage_markets{kind="subscribed"}', values: 9 9 9 9 9 9 9 0 stale}
    promql_expr_test:
      - {expr: 'polybus:verdict', eval_time: 0s, exp_samples: [{labels: 'polybus:verdict', value: 0}]}
      - {expr: 'polybus:verdict', eval_time: 5s, exp_samples: [{labels: 'polybus:verdict', value: 1}]}
      - {expr: 'polybus:verdict', eval_time: 10s, exp_samples: [{labels: 'polybus:verdict', value: 1}]}
      - {expr: 'polybus:verdict', eval_time: 15s, exp_samples: [{labels: 'polybus:verdict', value: 1}]}
      - {expr: 'polybus:verdict', eval_time: 20s, exp_samples: [{labels: 'polybus:verdict', value: 1}]}
      - {expr: 'polybus:verdict', eval_time: 25s, exp_samples: [{labels: 'polybus:verdict', value: 2}]}
      - {expr: 'polybus:verdict', eval_time: 30s, exp_samples: [{labels: 'polybus:verdict', value: 2}]}
      - {expr: 'polybus:verdict', eval_time: 35s, exp_samples: [{labels: 'polybus:verdict', value: 2}]}
      - {expr: 'polybus:verdict', eval_time: 40s, exp_samples: [{labels: 'polybus:verdict', value: 3}]}

  - name: "FollowedMarketNotLive: a 5 s outage passes, and one of 10 s does not"
    interval: 5s
    input_series:
      - {series: polybus_followed_not_live, values: 0 1 1 0 2 2 2 0}
    alert_rule_test:
      - {alertname: FollowedMarketNotLive, eval_time: 10s}
      - {alertname: FollowedMarketNotLive, eval_time: 15s}
      - {alertname: FollowedMarketNotLive, eval_time: 25s}
      - {alertname: FollowedMarketNotLive, eval_time: 35s}
      - alertname: FollowedMarketNotLive
        eval_time: 30s
        exp_alerts:
          - exp_labels: {severity: critical, scope: feed}
            exp_annotations:
              summary: "Followed markets not live for 10 s: 2"
              runbook: docs/reference/runbook.md#followedmarketnotlive

  - name: "FeedOffline: a start passes"
    interval: 5s
    input_series:
      - {series: polybus_health_level, values: 4x3 0x7 4x12}
    alert_rule_test:
      - {alertname: FeedOffline, eval_time: 15s}
      - {alertname: FeedOffline, eval_time: 85s}
      - alertname: FeedOffline
        eval_time: 90s
        exp_alerts:
          - exp_labels: {severity: critical, scope: feed}
            exp_annotations:
              summary: "The feed is offline, and no book is live"
              runbook: docs/reference/runbook.md#feedoffline

  - name: "HealthUnknown: a failover passes"
    interval: 5s
    input_series:
      - {series: 'polybus_health_level{instance="a"}', values: 0 0 stale}
      - {series: 'polybus_health_level{instance="b"}', values: _ _ _ 0x8 stale}
    alert_rule_test:
      - {alertname: HealthUnknown, eval_time: 40s}
      - {alertname: HealthUnknown, eval_time: 85s}
      - alertname: HealthUnknown
        eval_time: 90s
        exp_alerts:
          - exp_labels: {severity: critical, scope: cluster}
            exp_annotations:
              summary: "No governor is active, so the state of the feed is unknown"
              runbook: docs/reference/runbook.md#healthunknown

  - name: "WorkerLagging: one stall passes, and lagging on and off does not"
    interval: 5s
    input_series:
      - {series: 'polybus_worker_lagging{service="worker", instance="a"}', values: 0x11 1 0x12 1 0 1 0 1 0 1 0 1 0 1 0 1 0 1 0 1}
    alert_rule_test:
      - {alertname: WorkerLagging, eval_time: 1m40s}
      - alertname: WorkerLagging
        eval_time: 3m20s
        exp_alerts:
          - exp_labels: {severity: critical, scope: feed, service: worker, instance: a}
            exp_annotations:
              summary: "Worker a cannot keep up, and flags its books"
              runbook: docs/reference/runbook.md#workerlagging

  - name: "ServiceMissing: scaling down passes, until the last replica goes"
    interval: 5s
    input_series:
      - {series: 'polybus_ready{service="discovery"}', values: 1x20}
      - {series: 'polybus_ready{service="ingestor"}', values: 1x20}
      - {series: 'polybus_ready{service="worker", instance="a"}', values: 1 stale}
      - {series: 'polybus_ready{service="worker", instance="b"}', values: 1x9 stale}
    alert_rule_test:
      - {alertname: ServiceMissing, eval_time: 45s}
      - {alertname: ServiceMissing, eval_time: 75s}
      - alertname: ServiceMissing
        eval_time: 80s
        exp_alerts:
          - exp_labels: {severity: critical, scope: cluster, service: worker}
            exp_annotations:
              summary: "No worker is running"
              runbook: docs/reference/runbook.md#servicemissing

  - name: "NatsUnreachable: one member cut off is not that"
    interval: 5s
    input_series:
      - {series: 'polybus_bus_connected{instance="a"}', values: 0x8}
      - {series: 'polybus_bus_connected{instance="b"}', values: 1x3 0x4}
    alert_rule_test:
      - {alertname: NatsUnreachable, eval_time: 15s}
      - {alertname: NatsUnreachable, eval_time: 25s}
      - alertname: NatsUnreachable
        eval_time: 30s
        exp_alerts:
          - exp_labels: {severity: critical, scope: cluster}
            exp_annotations:
              summary: "No service is connected to NATS"
              runbook: docs/reference/runbook.md#natsunreachable

  - name: "RecorderNotWriting: soon"
    interval: 5s
    input_series:
      - {series: polybus_recorder_writing, values: 1 0x4}
    alert_rule_test:
      - {alertname: RecorderNotWriting, eval_time: 15s}
      - alertname: RecorderNotWriting
        eval_time: 20s
        exp_alerts:
          - exp_labels: {severity: critical, scope: recorder}
            exp_annotations:
              summary: "The recorder's disk is full or failing"
              runbook: docs/reference/runbook.md#recordernotwriting
