global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files: [rules.yml]

alerting:
  alertmanagers:
    - static_configs:
        - targets: ["alertmanager:9093"]

scrape_configs:
  # Docker answers a service's name with the address of each replica, so scaling needs no change here.
  # The final dots keep the host's search domains out of it.
  - job_name: polybus
    dns_sd_configs:
      - names: [discovery., governor., ingestor., worker., prices., trader., bots., notify., recorder., gateway.]
        type: A
        port: 9100
        refresh_interval: 5s
    relabel_configs:
      - source_labels: [__meta_dns_name]
        regex: '(.+)\.'
        target_label: service

  - job_name: alertmanager
    static_configs:
      - targets: ["alertmanager:9093"]
