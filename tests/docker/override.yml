services:
  # Debian does not package Grafana, so it has no stand-in. tests/deploy runs its dashboards' queries.
  grafana:
    profiles: [never]

  # A handler, mounted from outside the configuration's folder.
  worker:
    volumes: ["./examples:/handlers:ro"]
    environment:
      PYTHONPATH: /handlers
      POLYBUS_HANDLERS__CLASSES: large_trades:LargeTrades

  # A test runs this receiver on the container's own loopback.
  notify:
    volumes: ["./tests/docker/receiver.py:/receiver.py:ro"]
