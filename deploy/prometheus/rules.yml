# Each alert has a test in tests/deploy/rules and an entry in docs/reference/runbook.md.
# `critical`: books that users rely on are not live, or data is being lost. `warning`: the margin is shrinking.
# Only the active governor and discovery export the figures of the whole cluster, hence max().
groups:
  - name: verdict
    rules:
      # 0: all is live. 1: some books are flagged, or redundancy is lost. 2: no. 3: the governor is silent.
      - record: polybus:verdict
        expr: |
          2 * (max(polybus_health_level) >= bool 3) > 0
          or 2 * (max(polybus_coverage_markets{kind="live"}) == bool 0) > 0
          or clamp_max(
            max(polybus_health_level) + max(polybus_followed_not_live)
            + (max(polybus_coverage_markets{kind="live"}) < bool max(polybus_coverage_markets{kind="subscribed"})),
            1
          )
          or vector(3)

  - name: feed
    rules:
      - alert: FollowedMarketNotLive
        expr: | # unless the notify service reports it
          max(polybus_followed_not_live) > 0
          unless max(max_over_time(polybus_notify_replaces_alerts[1m])) == 1
        for: 10s
        labels: {severity: critical, scope: feed}
        annotations:
          summary: "Followed markets not live for 10 s: {{ $value }}"
          runbook: docs/reference/runbook.md#followedmarketnotlive

      - alert: FeedOffline
        expr: max(polybus_health_level) == 4
        for: 30s
        labels: {severity: critical, scope: feed}
        annotations:
          summary: The feed is offline, and no book is live
          runbook: docs/reference/runbook.md#feedoffline

      - alert: FeedImpaired
        expr: 2 <= max(polybus_health_level) < 4
        for: 1m
        labels: {severity: critical, scope: feed}
        annotations:
          summary: "The feed is at level {{ $value }}, and carries only part of its markets"
          runbook: docs/reference/runbook.md#feedimpaired

      - alert: FeedDegraded
        expr: max(polybus_health_level) == 1
        for: 10m
        labels: {severity: warning, scope: feed}
        annotations:
          summary: Legs have been lost, markets shed or books unverified for 10 minutes
          runbook: docs/reference/runbook.md#feeddegraded

      - alert: HealthUnknown
        expr: absent(polybus_health_level)
        for: 30s
        labels: {severity: critical, scope: cluster}
        annotations:
          summary: No governor is active, so the state of the feed is unknown
          runbook: docs/reference/runbook.md#healthunknown

      - alert: BooksNotLive
        expr: 1 - max(polybus_coverage_markets{kind="live"}) / max(polybus_coverage_markets{kind="subscribed"}) > 0.05
        for: 1m
        labels: {severity: warning, scope: feed}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the subscribed markets are not live"
          runbook: docs/reference/runbook.md#booksnotlive

      - alert: BooksUnverifiable
        expr: sum(polybus_worker_unverifiable) > 0
        for: 5m
        labels: {severity: warning, scope: feed}
        annotations:
          summary: "Live books with changes that have not been verified for a minute: {{ $value }}"
          runbook: docs/reference/runbook.md#booksunverifiable

      - alert: SequenceCheckStoodDown
        expr: max(polybus_ingestor_sequence_check{state="stood_down"}) == 1
        for: 1m
        labels: {severity: warning, scope: feed}
        annotations:
          summary: The venue's sequence numbers are no longer trusted, and books are checked by content alone
          runbook: docs/reference/runbook.md#sequencecheckstooddown

      - alert: FrequentSequenceHoles
        expr: sum(rate(polybus_ingestor_sequence_holes_total{kind!="epoch"}[1m])) > 0
        for: 10m
        labels: {severity: warning, scope: feed}
        annotations:
          summary: Sockets have skipped sequence numbers in each of the last 10 minutes
          runbook: docs/reference/runbook.md#frequentsequenceholes

      - alert: AuditsFailing
        expr: |
          sum(rate(polybus_ingestor_audits_total{result="failed"}[2m]))
          > sum(rate(polybus_ingestor_audits_total{result!="failed"}[2m]))
        for: 5m
        labels: {severity: warning, scope: feed}
        annotations:
          summary: Most REST audits have failed for 5 minutes
          runbook: docs/reference/runbook.md#auditsfailing

      - alert: BooksFoundWrong
        expr: sum(increase(polybus_worker_mismatches_total[10m])) > 20
        labels: {severity: warning, scope: feed}
        annotations:
          summary: Checks of content have found over 20 wrong books in 10 minutes
          runbook: docs/reference/runbook.md#booksfoundwrong

      - alert: FrequentGaps
        expr: sum(rate(polybus_worker_gaps_total[1m])) > 0
        for: 10m
        labels: {severity: warning, scope: feed}
        annotations:
          summary: Gaps have been announced in each of the last 10 minutes
          runbook: docs/reference/runbook.md#frequentgaps

      - alert: UnreadableEvents
        expr: |
          sum(increase(polybus_ingestor_parse_errors_total[5m])) > 10
          or sum(increase(polybus_worker_bad_events_total[5m])) > 10
        labels: {severity: warning, scope: feed}
        annotations:
          summary: The venue sends events that cannot be read
          runbook: docs/reference/runbook.md#unreadableevents

      - alert: VenueLagHigh
        expr: max(polybus_ingestor_venue_lag_seconds) > 2
        for: 1m
        labels: {severity: warning, scope: feed}
        annotations:
          summary: "Events arrive {{ $value | humanizeDuration }} after the venue's timestamps"
          runbook: docs/reference/runbook.md#venuelaghigh

      - alert: BreakerOpen
        expr: sum(polybus_ingestor_breakers{state!="closed"}) > 0
        for: 2m
        labels: {severity: warning, scope: feed}
        annotations:
          summary: "Shards whose dials keep failing: {{ $value }}"
          runbook: docs/reference/runbook.md#breakeropen

      - alert: SocketsChurning
        expr: sum(increase(polybus_ingestor_closes_total{code!="ours"}[10m])) > 30
        labels: {severity: warning, scope: feed}
        annotations:
          summary: The venue or the network has closed over 30 sockets in 10 minutes
          runbook: docs/reference/runbook.md#socketschurning

      - alert: WorkerLagging
        expr: avg_over_time(polybus_worker_lagging[1m]) > 0.25
        for: 30s
        labels: {severity: critical, scope: feed}
        annotations:
          summary: "Worker {{ $labels.instance }} cannot keep up, and flags its books"
          runbook: docs/reference/runbook.md#workerlagging

      - alert: LatencyHigh
        expr: |
          max(polybus_governor_latency_ms{quantile="p99"}) > max(polybus_governor_latency_target_ms{quantile="p99"})
        for: 5m
        labels: {severity: warning, scope: feed}
        annotations:
          summary: "The p99 from receipt to publishing is {{ $value | humanize }} ms, above its target"
          runbook: docs/reference/runbook.md#latencyhigh

  - name: cluster
    rules:
      # A stopped container leaves Docker's DNS, so its `up` vanishes instead of turning 0.
      - alert: ServiceMissing
        expr: |
          absent(polybus_ready{service="discovery"})
          or absent(polybus_ready{service="ingestor"})
          or absent(polybus_ready{service="worker"})
        for: 30s
        labels: {severity: critical, scope: cluster}
        annotations:
          summary: "No {{ $labels.service }} is running"
          runbook: docs/reference/runbook.md#servicemissing

      - alert: ServiceGone
        expr: |
          group by (service) (max_over_time(polybus_ready{service=~"prices|trader|recorder|gateway"}[1h]))
          unless group by (service) (polybus_ready)
        for: 1m
        labels: {severity: warning, scope: cluster}
        annotations:
          summary: "The {{ $labels.service }} was running in the last hour, and is not now"
          runbook: docs/reference/runbook.md#servicegone

      - alert: MemberUnwell
        expr: up{job="polybus"} == 0 or polybus_ready == 0
        for: 2m
        labels: {severity: warning, scope: feed}
        annotations:
          summary: "The {{ $labels.service }} at {{ $labels.instance }} does not answer, or is not ready"
          runbook: docs/reference/runbook.md#memberunwell

      - alert: MemberRestarting
        expr: max by (service) (changes(process_start_time_seconds{job="polybus"}[15m])) >= 3
        labels: {severity: warning, scope: cluster}
        annotations:
          summary: "A {{ $labels.service }} has restarted {{ $value }} times in 15 minutes"
          runbook: docs/reference/runbook.md#memberrestarting

      - alert: NatsUnreachable
        expr: max(polybus_bus_connected) == 0
        for: 10s
        labels: {severity: critical, scope: cluster}
        annotations:
          summary: No service is connected to NATS
          runbook: docs/reference/runbook.md#natsunreachable

      # NATS cuts off a member that falls far behind. It is back too soon for `bus_connected` to show that.
      - alert: BusReconnecting
        expr: max by (service) (changes(polybus_bus_connections_total[15m])) >= 3
        labels: {severity: warning, scope: cluster}
        annotations:
          summary: "A {{ $labels.service }} has connected to NATS at least {{ $value }} times in 15 minutes"
          runbook: docs/reference/runbook.md#busreconnecting

      - alert: BusDropping
        expr: sum by (service, cause) (increase(polybus_bus_dropped_total{cause!="disconnected"}[5m])) > 0
        labels: {severity: warning, scope: cluster}
        annotations:
          summary: "A {{ $labels.service }} has dropped messages: {{ $labels.cause }}"
          runbook: docs/reference/runbook.md#busdropping

      - alert: RedisUnreachable
        expr: min(polybus_registry_stored) == 0
        for: 1m
        labels: {severity: warning, scope: cluster}
        annotations:
          summary: Redis takes no writes, so the set of markets cannot change
          runbook: docs/reference/runbook.md#redisunreachable

      - alert: CatalogueStale
        expr: max(polybus_scan_age_seconds{scan="top"}) > 600
        labels: {severity: warning, scope: cluster}
        annotations:
          summary: "The catalogue was last refreshed {{ $value | humanizeDuration }} ago"
          runbook: docs/reference/runbook.md#cataloguestale

      - alert: OverBudget
        expr: max by (resource) (polybus_governor_resource_usage) > max by (resource) (polybus_governor_resource_target)
        for: 5m
        labels: {severity: warning, scope: cluster}
        annotations:
          summary: "A member uses {{ $value | humanizePercentage }} of its {{ $labels.resource }} budget"
          runbook: docs/reference/runbook.md#overbudget

      - alert: AlertsNotDelivered
        expr: sum(increase(alertmanager_notifications_failed_total[15m])) > 0 or up{job="alertmanager"} == 0
        for: 1m
        labels: {severity: warning, scope: cluster}
        annotations:
          summary: Alertmanager is down, or the webhook refuses its messages
          runbook: docs/reference/runbook.md#alertsnotdelivered

  - name: recording and trading
    rules:
      - alert: RecorderNotWriting
        expr: min(polybus_recorder_writing) == 0
        for: 15s
        labels: {severity: critical, scope: recorder}
        annotations:
          summary: The recorder's disk is full or failing
          runbook: docs/reference/runbook.md#recordernotwriting

      - alert: RecorderDiskLow
        expr: min(polybus_recorder_disk_free_bytes) < 2e9
        for: 5m
        labels: {severity: warning, scope: recorder}
        annotations:
          summary: "The recorder's disk has {{ $value | humanize }}B free"
          runbook: docs/reference/runbook.md#recorderdisklow

      - alert: PricesStale
        expr: sum(polybus_prices{status="stale"}) > 0
        for: 1m
        labels: {severity: warning, scope: prices}
        annotations:
          summary: "Reference prices not live for a minute: {{ $value }}"
          runbook: docs/reference/runbook.md#pricesstale

      - alert: TradingStopped
        expr: | # unless the notify service reports it
          (max(polybus_trader_halted) == 1 or max(polybus_trader_breaker_tripped) == 1)
          unless max(max_over_time(polybus_notify_replaces_alerts[1m])) == 1
        for: 1m
        labels: {severity: warning, scope: trading}
        annotations:
          summary: The trader is halted, or has reached its daily loss
          runbook: docs/reference/runbook.md#tradingstopped

      - alert: LiveAccountUncertain
        expr: max(increase(polybus_trader_discrepancies_total[15m])) > 0 or max(min_over_time(polybus_trader_unknown_orders[1m])) > 0
        labels: {severity: critical, scope: trading}
        annotations:
          summary: The wallet differs from the journal, or a real order's fate is not known
          runbook: docs/reference/runbook.md#liveaccountuncertain

      - alert: HandlerDisabled
        expr: max by (handler) (polybus_handler_disabled) == 1
        labels: {severity: warning, scope: trading}
        annotations:
          summary: "{{ $labels.handler }} was disabled for failing or being slow"
          runbook: docs/reference/runbook.md#handlerdisabled

      - alert: BotDead
        expr: | # unless the notify service reports it
          max by (bot) (polybus_bot_state{state=~"failed|restarting|starting"}) == 1
          unless ignoring (bot) max(max_over_time(polybus_notify_replaces_alerts[1m])) == 1
        for: 2m
        labels: {severity: critical, scope: trading}
        annotations:
          summary: "The bot {{ $labels.bot }} has not been running for two minutes"
          runbook: docs/reference/runbook.md#botdead

      - alert: BotsNotSupervised
        expr: max(last_over_time(polybus_bots_configured[1h])) > 0 unless max(polybus_bots_leading) == 1
        for: 2m
        labels: {severity: critical, scope: trading}
        annotations:
          summary: No bots service is acting, so no bot is running
          runbook: docs/reference/runbook.md#botsnotsupervised

      - alert: NotificationsFailing
        expr: max(polybus_notify_failing_receivers) > 0
        for: 5m
        labels: {severity: warning, scope: trading}
        annotations:
          summary: Notifications do not reach one of notify.urls
          runbook: docs/reference/runbook.md#notificationsfailing
