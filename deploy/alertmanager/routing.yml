# render.sh completes this with the receiver `webhook`.
route:
  receiver: webhook
  group_by: [alertname]
  group_wait: 5s # long enough for a cause to arrive and hide its effects
  group_interval: 1m
  repeat_interval: 4h

inhibit_rules:
  # With the whole feed down, alerts about its parts say nothing new. The alert on followed markets is never hidden.
  - source_matchers: ['alertname =~ "FeedOffline|NatsUnreachable"']
    target_matchers: ['scope = "feed"', 'severity = "warning"']
