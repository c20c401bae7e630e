apiVersion: 1
providers:
  - name: polybus
    type: file
    options:
      path: /etc/grafana/dashboards
