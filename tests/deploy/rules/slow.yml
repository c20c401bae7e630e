# The rules that wait for minutes, evaluated less often than in use to save time.
rule_files: [../../../deploy/prometheus/rules.yml]
evaluation_interval: 30s

tests:
  - name: "FeedImpaired: levels 2 and 3 count together, and 1 and 4 not at all"
    interval: 30s
    input_series:
      - {series: polybus_health_level, values: 1 1 1 2 3 3 4 4 4}
    alert_rule_test:
      - {alertname: FeedImpaired, eval_time: 1m}
      - {alertname: FeedImpaired, eval_time: 2m}
      - {alertname: FeedImpaired, eval_time: 4m}
      - alertname: FeedImpaired
        eval_time: 2m30s
        exp_alerts:
          - exp_labels: {severity: critical, scope: feed}
            exp_annotations:
              summary: "The feed is at level 3, and carries only part of its markets"
              runbook: docs/reference/runbook.md#feedimpaired

  - name: "FeedDegraded: only when it lasts"
    interval: 1m
    input_series:
      - {series: polybus_health_level, values: 0 1x15}
    alert_rule_test:
      - {alertname: FeedDegraded, eval_time: 10m}
      - alertname: FeedDegraded
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, scope: feed}
            exp_annotations:
              summary: "Legs have been lost, markets shed or books unverified for 10 minutes"
              runbook: docs/reference/runbook.md#feeddegraded

  - name: "BooksNotLive: a few flagged books pass"
    interval: 1m
    input_series:
      - {series: 'polybus_coverage_markets{kind="live"}', values: 0 96 96 80 80}
      - {series: 'polybus_coverage_markets{kind="subscribed"}', values: 0 100x3}
    alert_rule_test:
      - {alertname: BooksNotLive, eval_time: 2m}
      - {alertname: BooksNotLive, eval_time: 3m}
      - alertname: BooksNotLive
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: warning, scope: feed}
            exp_annotations:
              summary: "20% of the subscribed markets are not live"
              runbook: docs/reference/runbook.md#booksnotlive

  - name: "BooksUnverifiable: summed over workers"
    interval: 1m
    input_series:
      - {series: 'polybus_worker_unverifiable{instance="a"}', values: 0 3x6}
      - {series: 'polybus_worker_unverifiable{instance="b"}', values: 0 4x6}
    alert_rule_test:
      - {alertname: BooksUnverifiable, eval_time: 5m}
      - alertname: BooksUnverifiable
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, scope: feed}
            exp_annotations:
              summary: "Live books with changes that have not been verified for a minute: 7"
              runbook: docs/reference/runbook.md#booksunverifiable

  - name: "SequenceCheckStoodDown: on one ingestor, until it earns trust again"
    interval: 30s
    input_series:
      - {series: 'polybus_ingestor_sequence_check{instance="a",state="stood_down"}', values: 0x3 1x5 0x5}
      - {series: 'polybus_ingestor_sequence_check{instance="b",state="stood_down"}', values: 0x15}
      - {series: 'polybus_ingestor_sequence_check{instance="b",state="absent"}', values: 1x15}
    alert_rule_test:
      - {alertname: SequenceCheckStoodDown, eval_time: 2m30s}
      - {alertname: SequenceCheckStoodDown, eval_time: 6m}
      - alertname: SequenceCheckStoodDown
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: warning, scope: feed}
            exp_annotations:
              summary: "The venue's sequence numbers are no longer trusted, and books are checked by content alone"
              runbook: docs/reference/runbook.md#sequencecheckstooddown

  - name: "FrequentSequenceHoles: new epochs and one large loss pass"
    interval: 30s
    input_series:
      - {series: 'polybus_ingestor_sequence_holes_total{kind="epoch"}', values: 0+9x52}
      - {series: 'polybus_ingestor_sequence_holes_total{kind="skip"}', values: 0 500x25 501+1x25}
    alert_rule_test:
      - {alertname: FrequentSequenceHoles, eval_time: 12m}
      - {alertname: FrequentSequenceHoles, eval_time: 22m}
      - alertname: FrequentSequenceHoles
        eval_time: 25m
        exp_alerts:
          - exp_labels: {severity: warning, scope: feed}
            exp_annotations:
              summary: "Sockets have skipped sequence numbers in each of the last 10 minutes"
              runbook: docs/reference/runbook.md#frequentsequenceholes

  - name: "AuditsFailing: a few failures pass"
    interval: 30s
    input_series:
      - {series: 'polybus_ingestor_audits_total{result="failed"}', values: 0+1x40}
      - {series: 'polybus_ingestor_audits_total{result="level"}', values: 0+50x20 1000x19}
    alert_rule_test:
      - {alertname: AuditsFailing, eval_time: 10m}
      - {alertname: AuditsFailing, eval_time: 15m}
      - alertname: AuditsFailing
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning, scope: feed}
            exp_annotations:
              summary: "Most REST audits have failed for 5 minutes"
              runbook: docs/reference/runbook.md#auditsfailing

  - name: "BooksFoundWrong: summed over checks"
    interval: 30s
    input_series:
      - {series: 'polybus_worker_mismatches_total{check="book"}', values: 0x20 15x20}
      - {series: 'polybus_worker_mismatches_total{check="best_prices"}', values: 0x26 15x14}
    alert_rule_test:
      - {alertname: BooksFoundWrong, eval_time: 12m}
      - alertname: BooksFoundWrong
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, scope: feed}
            exp_annotations:
              summary: "Checks of content have found over 20 wrong books in 10 minutes"
              runbook: docs/reference/runbook.md#booksfoundwrong

  - name: "FrequentGaps: one large loss passes"
    interval: 15s
    input_series:
      - {series: polybus_worker_gaps_total, values: 0 500x50 501+1x50}
    alert_rule_test:
      - {alertname: FrequentGaps, eval_time: 11m}
      - {alertname: FrequentGaps, eval_time: 22m}
      - alertname: FrequentGaps
        eval_time: 24m
        exp_alerts:
          - exp_labels: {severity: warning, scope: feed}
            exp_annotations:
              summary: "Gaps have been announced in each of the last 10 minutes"
              runbook: docs/reference/runbook.md#frequentgaps

  - name: "UnreadableEvents: at the ingestor"
    interval: 1m
    input_series:
      - {series: polybus_ingestor_parse_errors_total, values: 0+1x5 50}
    alert_rule_test:
      - {alertname: UnreadableEvents, eval_time: 5m}
      - alertname: UnreadableEvents
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, scope: feed}
            exp_annotations:
              summary: "The venue sends events that cannot be read"
              runbook: docs/reference/runbook.md#unreadableevents

  - name: "UnreadableEvents: at the worker"
    interval: 1m
    input_series:
      - {series: polybus_ingestor_parse_errors_total, values: 0x6}
      - {series: polybus_worker_bad_events_total, values: 0+1x5 50}
    alert_rule_test:
      - {alertname: UnreadableEvents, eval_time: 5m}
      - alertname: UnreadableEvents
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, scope: feed}
            exp_annotations:
              summary: "The venue sends events that cannot be read"
              runbook: docs/reference/runbook.md#unreadableevents

  - name: "VenueLagHigh: the worst ingestor counts"
    interval: 1m
    input_series:
      - {series: 'polybus_ingestor_venue_lag_seconds{instance="a"}', values: 0.1x4}
      - {series: 'polybus_ingestor_venue_lag_seconds{instance="b"}', values: 1.9 1.9 5 5}
    alert_rule_test:
      - {alertname: VenueLagHigh, eval_time: 2m}
      - alertname: VenueLagHigh
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, scope: feed}
            exp_annotations:
              summary: "Events arrive 5s after the venue's timestamps"
              runbook: docs/reference/runbook.md#venuelaghigh

  - name: "BreakerOpen: a probe that fails does not reset it"
    interval: 1m
    input_series:
      - {series: 'polybus_ingestor_breakers{state="closed"}', values: 3 2 2 2}
      - {series: 'polybus_ingestor_breakers{state="open"}', values: 0 1 0 1}
      - {series: 'polybus_ingestor_breakers{state="half_open"}', values: 0 0 1 0}
    alert_rule_test:
      - {alertname: BreakerOpen, eval_time: 2m}
      - alertname: BreakerOpen
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, scope: feed}
            exp_annotations:
              summary: "Shards whose dials keep failing: 1"
              runbook: docs/reference/runbook.md#breakeropen

  - name: "SocketsChurning: our own closes do not count"
    interval: 1m
    input_series:
      - {series: 'polybus_ingestor_closes_total{code="ours"}', values: 0+20x12}
      - {series: 'polybus_ingestor_closes_total{code="1006"}', values: 0+1x10 60}
    alert_rule_test:
      - {alertname: SocketsChurning, eval_time: 10m}
      - alertname: SocketsChurning
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, scope: feed}
            exp_annotations:
              summary: "The venue or the network has closed over 30 sockets in 10 minutes"
              runbook: docs/reference/runbook.md#socketschurning

  - name: "LatencyHigh: against the configured target"
    interval: 1m
    input_series:
      - {series: 'polybus_governor_latency_ms{quantile="p99"}', values: 150x5 250x6}
      - {series: 'polybus_governor_latency_target_ms{quantile="p99"}', values: 200x12}
    alert_rule_test:
      - {alertname: LatencyHigh, eval_time: 5m}
      - {alertname: LatencyHigh, eval_time: 10m}
      - alertname: LatencyHigh
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, scope: feed}
            exp_annotations:
              summary: "The p99 from receipt to publishing is 250 ms, above its target"
              runbook: docs/reference/runbook.md#latencyhigh

  - name: "ServiceGone: one that never ran is not missed, nor one that left an hour ago"
    interval: 1m
    input_series:
      - {series: 'polybus_ready{service="gateway"}', values: 1x70}
      - {series: 'polybus_ready{service="recorder"}', values: 1 1 stale}
    alert_rule_test:
      - {alertname: ServiceGone, eval_time: 2m}
      - {alertname: ServiceGone, eval_time: 65m}
      - alertname: ServiceGone
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, scope: cluster, service: recorder}
            exp_annotations:
              summary: "The recorder was running in the last hour, and is not now"
              runbook: docs/reference/runbook.md#servicegone

  - name: "MemberUnwell: not answering"
    interval: 1m
    input_series:
      - {series: 'up{job="polybus", service="worker", instance="a"}', values: 1 0 0 0}
    alert_rule_test:
      - {alertname: MemberUnwell, eval_time: 2m}
      - alertname: MemberUnwell
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, scope: feed, job: polybus, service: worker, instance: a}
            exp_annotations:
              summary: "The worker at a does not answer, or is not ready"
              runbook: docs/reference/runbook.md#memberunwell

  - name: "MemberUnwell: not ready"
    interval: 1m
    input_series:
      - {series: 'polybus_ready{service="worker", instance="a"}', values: 0 1 0 0 0}
    alert_rule_test:
      - {alertname: MemberUnwell, eval_time: 3m}
      - alertname: MemberUnwell
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: warning, scope: feed, service: worker, instance: a}
            exp_annotations:
              summary: "The worker at a does not answer, or is not ready"
              runbook: docs/reference/runbook.md#memberunwell

  - name: "MemberRestarting: two restarts pass"
    interval: 1m
    input_series:
      - {series: 'process_start_time_seconds{job="polybus", service="worker", instance="a"}', values: 1 60 120 120 240}
    alert_rule_test:
      - {alertname: MemberRestarting, eval_time: 3m}
      - alertname: MemberRestarting
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: warning, scope: cluster, service: worker}
            exp_annotations:
              summary: "A worker has restarted 3 times in 15 minutes"
              runbook: docs/reference/runbook.md#memberrestarting

  - name: "BusReconnecting: two cuts pass, and so does one for each replica"
    interval: 1m
    input_series:
      - {series: 'polybus_bus_connections_total{service="worker", instance="a"}', values: 1 2 3 3 9}
      - {series: 'polybus_bus_connections_total{service="worker", instance="b"}', values: 1 2 2 2 2}
    alert_rule_test:
      - {alertname: BusReconnecting, eval_time: 3m}
      - alertname: BusReconnecting
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: warning, scope: cluster, service: worker}
            exp_annotations:
              summary: "A worker has connected to NATS at least 3 times in 15 minutes"
              runbook: docs/reference/runbook.md#busreconnecting

  - name: "BusDropping: what is dropped without a connection has its own alert"
    interval: 1m
    input_series:
      - {series: 'polybus_bus_dropped_total{service="worker", cause="disconnected"}', values: 0+9x3}
      - {series: 'polybus_bus_dropped_total{service="worker", cause="overflow"}', values: 0 0 0 1}
    alert_rule_test:
      - {alertname: BusDropping, eval_time: 2m}
      - alertname: BusDropping
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, scope: cluster, service: worker, cause: overflow}
            exp_annotations:
              summary: "A worker has dropped messages: overflow"
              runbook: docs/reference/runbook.md#busdropping

  - name: "RedisUnreachable: a restart passes"
    interval: 30s
    input_series:
      - {series: polybus_registry_stored, values: 1 0 1 0 0 0}
    alert_rule_test:
      - {alertname: RedisUnreachable, eval_time: 1m}
      - {alertname: RedisUnreachable, eval_time: 2m}
      - alertname: RedisUnreachable
        eval_time: 2m30s
        exp_alerts:
          - exp_labels: {severity: warning, scope: cluster}
            exp_annotations:
              summary: "Redis takes no writes, so the set of markets cannot change"
              runbook: docs/reference/runbook.md#redisunreachable

  - name: "CatalogueStale: the slow full scan does not count"
    interval: 1m
    input_series:
      - {series: 'polybus_scan_age_seconds{scan="top"}', values: 0+60x11}
      - {series: 'polybus_scan_age_seconds{scan="full"}', values: 900+60x11}
    alert_rule_test:
      - {alertname: CatalogueStale, eval_time: 10m}
      - alertname: CatalogueStale
        eval_time: 11m
        exp_alerts:
          - exp_labels: {severity: warning, scope: cluster}
            exp_annotations:
              summary: "The catalogue was last refreshed 11m 0s ago"
              runbook: docs/reference/runbook.md#cataloguestale

  - name: "OverBudget: each resource has its own target"
    interval: 1m
    input_series:
      - {series: 'polybus_governor_resource_usage{resource="cpu"}', values: 0.5 0.75x6}
      - {series: 'polybus_governor_resource_usage{resource="memory"}', values: 0.75x7}
      - {series: 'polybus_governor_resource_target{resource="cpu"}', values: 0.7x7}
      - {series: 'polybus_governor_resource_target{resource="memory"}', values: 0.8x7}
    alert_rule_test:
      - {alertname: OverBudget, eval_time: 5m}
      - alertname: OverBudget
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, scope: cluster, resource: cpu}
            exp_annotations:
              summary: "A member uses 75% of its cpu budget"
              runbook: docs/reference/runbook.md#overbudget

  - name: "AlertsNotDelivered: the webhook fails"
    interval: 1m
    input_series:
      - {series: 'up{job="alertmanager"}', values: 1x4}
      - {series: 'alertmanager_notifications_failed_total{integration="webhook"}', values: 0 0 1 1}
    alert_rule_test:
      - {alertname: AlertsNotDelivered, eval_time: 2m}
      - alertname: AlertsNotDelivered
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, scope: cluster}
            exp_annotations:
              summary: "Alertmanager is down, or the webhook refuses its messages"
              runbook: docs/reference/runbook.md#alertsnotdelivered

  - name: "AlertsNotDelivered: Alertmanager is down"
    interval: 1m
    input_series:
      - {series: 'up{job="alertmanager"}', values: 1 0 0}
    alert_rule_test:
      - {alertname: AlertsNotDelivered, eval_time: 1m}
      - alertname: AlertsNotDelivered
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: warning, scope: cluster, job: alertmanager}
            exp_annotations:
              summary: "Alertmanager is down, or the webhook refuses its messages"
              runbook: docs/reference/runbook.md#alertsnotdelivered

  - name: "RecorderDiskLow: before recording pauses"
    interval: 1m
    input_series:
      - {series: polybus_recorder_disk_free_bytes, values: 3000000000 1500000000x6}
    alert_rule_test:
      - {alertname: RecorderDiskLow, eval_time: 5m}
      - alertname: RecorderDiskLow
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: warning, scope: recorder}
            exp_annotations:
              summary: "The recorder's disk has 1.5GB free"
              runbook: docs/reference/runbook.md#recorderdisklow

  - name: "PricesStale: not during a redial"
    interval: 1m
    input_series:
      - {series: 'polybus_prices{status="stale"}', values: 2 0 2 2}
    alert_rule_test:
      - {alertname: PricesStale, eval_time: 2m}
      - alertname: PricesStale
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, scope: prices}
            exp_annotations:
              summary: "Reference prices not live for a minute: 2"
              runbook: docs/reference/runbook.md#pricesstale

  - name: "TradingStopped: halted, beside a standby"
    interval: 1m
    input_series:
      - {series: 'polybus_trader_halted{instance="a"}', values: 0 1 1}
      - {series: 'polybus_trader_halted{instance="b"}', values: 0 0 0}
    alert_rule_test:
      - {alertname: TradingStopped, eval_time: 1m}
      - alertname: TradingStopped
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: warning, scope: trading}
            exp_annotations:
              summary: "The trader is halted, or has reached its daily loss"
              runbook: docs/reference/runbook.md#tradingstopped

  - name: "TradingStopped: by the breaker"
    interval: 1m
    input_series:
      - {series: polybus_trader_halted, values: 0 0 0}
      - {series: polybus_trader_breaker_tripped, values: 0 1 1}
    alert_rule_test:
      - {alertname: TradingStopped, eval_time: 1m}
      - alertname: TradingStopped
        eval_time: 2m
        exp_alerts:
          - exp_labels: {severity: warning, scope: trading}
            exp_annotations:
              summary: "The trader is halted, or has reached its daily loss"
              runbook: docs/reference/runbook.md#tradingstopped

  - name: "LiveAccountUncertain: a discrepancy"
    interval: 1m
    input_series:
      - {series: polybus_trader_discrepancies_total, values: 0 0 1 1}
    alert_rule_test:
      - {alertname: LiveAccountUncertain, eval_time: 1m}
      - alertname: LiveAccountUncertain
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, scope: trading}
            exp_annotations:
              summary: "The wallet differs from the journal, or a real order's fate is not known"
              runbook: docs/reference/runbook.md#liveaccountuncertain

  - name: "LiveAccountUncertain: an order stays unknown"
    interval: 1m
    input_series:
      - {series: polybus_trader_unknown_orders, values: 0 0 1 1}
    alert_rule_test:
      - {alertname: LiveAccountUncertain, eval_time: 1m}
      - alertname: LiveAccountUncertain
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, scope: trading}
            exp_annotations:
              summary: "The wallet differs from the journal, or a real order's fate is not known"
              runbook: docs/reference/runbook.md#liveaccountuncertain

  - name: "HandlerDisabled: on any worker"
    interval: 1m
    input_series:
      - {series: 'polybus_handler_disabled{handler="mine:Logger", instance="a"}', values: 0 0}
      - {series: 'polybus_handler_disabled{handler="mine:Logger", instance="b"}', values: 0 1}
    alert_rule_test:
      - {alertname: HandlerDisabled, eval_time: 30s}
      - alertname: HandlerDisabled
        eval_time: 1m
        exp_alerts:
          - exp_labels: {severity: warning, scope: trading, handler: 'mine:Logger'}
            exp_annotations:
              summary: "mine:Logger was disabled for failing or being slow"
              runbook: docs/reference/runbook.md#handlerdisabled

  - name: "BotDead: one that has failed, and not one that is stopped or was restarted"
    interval: 1m
    input_series:
      - {series: 'polybus_bot_state{bot="maker", state="failed"}', values: 0 1 1 1 1}
      - {series: 'polybus_bot_state{bot="paused", state="stopped"}', values: 1 1 1 1 1}
      - {series: 'polybus_bot_state{bot="taker", state="restarting"}', values: 0 1 0 0 1}
    alert_rule_test:
      - {alertname: BotDead, eval_time: 2m}
      - alertname: BotDead
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, scope: trading, bot: maker}
            exp_annotations:
              summary: "The bot maker has not been running for two minutes"
              runbook: docs/reference/runbook.md#botdead

  - name: "BotsNotSupervised: the service has gone"
    interval: 1m
    input_series:
      - {series: polybus_bots_configured, values: 1 1 1 1 stale}
      - {series: polybus_bots_leading, values: 1 1 1 1 stale}
    alert_rule_test:
      - {alertname: BotsNotSupervised, eval_time: 3m}
      - alertname: BotsNotSupervised
        eval_time: 7m
        exp_alerts:
          - exp_labels: {severity: critical, scope: trading}
            exp_annotations:
              summary: "No bots service is acting, so no bot is running"
              runbook: docs/reference/runbook.md#botsnotsupervised

  - name: "BotsNotSupervised: not without bots"
    interval: 1m
    input_series:
      - {series: polybus_bots_configured, values: 0 0 stale}
    alert_rule_test:
      - {alertname: BotsNotSupervised, eval_time: 7m}

  - name: "What the notify service reports is held back, until it stops delivering"
    interval: 1m
    input_series:
      - {series: polybus_notify_replaces_alerts, values: 1x5 0x10}
      - {series: polybus_notify_failing_receivers, values: 0x5 1x10}
      - {series: polybus_trader_halted, values: 1x15}
      - {series: polybus_followed_not_live, values: 1x15}
      - {series: 'polybus_bot_state{bot="maker", state="failed"}', values: 1x15}
    alert_rule_test:
      - {alertname: TradingStopped, eval_time: 5m}
      - {alertname: FollowedMarketNotLive, eval_time: 5m}
      - {alertname: BotDead, eval_time: 5m}
      - {alertname: NotificationsFailing, eval_time: 8m}
      - alertname: TradingStopped
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, scope: trading}
            exp_annotations:
              summary: The trader is halted, or has reached its daily loss
              runbook: docs/reference/runbook.md#tradingstopped
      - alertname: NotificationsFailing
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, scope: trading}
            exp_annotations:
              summary: Notifications do not reach one of notify.urls
              runbook: docs/reference/runbook.md#notificationsfailing
