# The whole cluster on Polymarket: docker compose up -d
# It reads polybus.toml and .env if they are there. docs/guides/production.md lists the variables. Needs Compose 2.26 or newer.
name: polybus

x-container: &container
  restart: unless-stopped
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: json-file
    options: {max-size: 10m, max-file: "5"}

x-check: &check
  interval: 10s
  timeout: 5s
  start_period: 60s

x-environment: &environment
  POLYBUS_PROFILE: ${POLYBUS_PROFILE:-production}
  POLYBUS_NATS_URL: nats://nats:4222
  POLYBUS_REDIS_URL: redis://:${REDIS_PASSWORD:-}@redis:6379

x-service: &service
  <<: *container
  image: ${SERVICE_IMAGE:-polybus:local}
  pull_policy: never # `discovery` builds it for all
  init: true
  environment: *environment
  env_file:
    - {path: "${CONFIG_DIR:-.}/.env", required: false}
  # A folder, because Docker would answer the mount of a missing polybus.toml by making a directory of that name.
  volumes: [&config "${CONFIG_DIR:-.}:/config:ro"]
  working_dir: /config
  # Services start in any order. This makes them stop before the servers do.
  depends_on: [nats, redis]

services:
  nats:
    <<: *container
    image: ${NATS_IMAGE:-nats:2.14.6-alpine}
    command: [nats-server, --config, /etc/nats/open.conf]
    user: "65534:65534"
    environment:
      # NATS parses a variable as configuration, so text needs quotes of its own.
      WEBSOCKET_ORIGIN: "'${WEBSOCKET_ORIGIN:-http://localhost:8000}'"
    volumes: ["./deploy/nats:/etc/nats:ro"]
    ports:
      - 127.0.0.1:${NATS_PORT:-4222}:4222
      - 127.0.0.1:${WEBSOCKET_PORT:-4280}:4280
    healthcheck:
      <<: *check
      test: [CMD, wget, -qO, /dev/null, "http://127.0.0.1:8222/healthz"]

  redis:
    <<: *container
    image: ${REDIS_IMAGE:-redis:8.8.3-alpine}
    command: redis-server --dir /data --appendonly yes --save "" --protected-mode no --requirepass "${REDIS_PASSWORD:-}"
    user: redis
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:-}
    volumes: ["redis:/data"]
    healthcheck:
      <<: *check
      test: [CMD-SHELL, "redis-cli ping 2>/dev/null | grep -q PONG"]

  discovery:
    <<: *service
    build:
      context: .
      dockerfile: deploy/Dockerfile
      args: [PYTHON_IMAGE, EXTRAS]
    command: [discovery]
    environment: {<<: *environment, POLYBUS_NATS__USER: feed}
    deploy: {replicas: "${DISCOVERY_REPLICAS:-1}"}

  governor:
    <<: *service
    command: [governor]
    environment: {<<: *environment, POLYBUS_NATS__USER: feed}
    deploy: {replicas: "${GOVERNOR_REPLICAS:-1}"}

  ingestor:
    <<: *service
    command: [ingestor]
    environment: {<<: *environment, POLYBUS_NATS__USER: feed}
    deploy: {replicas: "${INGESTOR_REPLICAS:-1}"}

  worker:
    <<: *service
    command: [worker]
    environment: {<<: *environment, POLYBUS_NATS__USER: worker}
    deploy: {replicas: "${WORKER_REPLICAS:-2}"}

  prices:
    <<: *service
    command: [prices] # docker-compose.prices.yml gives it credentials
    environment: {<<: *environment, POLYBUS_NATS__USER: feed}

  trader:
    <<: *service
    command: [trader]
    # This volume holds the history of fills, and tells a lost ledger from a first start.
    volumes: [*config, "trader:/data"]

  bots:
    <<: *service
    command: [bots, serve]
    environment: {<<: *environment, POLYBUS_NATS__USER: bots}
    # This volume holds each bot's log and working directory.
    volumes: [*config, "bots:/data"]
    # It stops before the trader, so that the bots can still cancel their orders.
    depends_on: [nats, redis, trader]

  notify:
    <<: *service
    command: [notify, serve] # it does nothing without notify.urls
    environment: {<<: *environment, POLYBUS_NATS__USER: notifier}

  recorder:
    <<: *service
    command: [recorder]
    environment: {<<: *environment, POLYBUS_NATS__USER: recorder}
    deploy: {replicas: "${RECORDER_REPLICAS:-1}"} # 0 or 1
    volumes: [*config, "recordings:/recordings"]

  gateway:
    <<: *service
    command: [gateway]
    environment:
      <<: *environment
      POLYBUS_NATS__USER: gateway
      POLYBUS_GATEWAY__HOST: 0.0.0.0
      POLYBUS_GATEWAY__PORT: "8080"
    ports: ["127.0.0.1:${GATEWAY_PORT:-8080}:8080"]

  prometheus:
    <<: *container
    image: ${PROMETHEUS_IMAGE:-prom/prometheus:v3.13.3}
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.time=15d
      - --storage.tsdb.retention.size=2GB
      - --web.external-url=http://localhost:${PROMETHEUS_PORT:-9090}
    volumes: ["./deploy/prometheus:/etc/prometheus:ro", "prometheus:/prometheus"]
    ports: ["127.0.0.1:${PROMETHEUS_PORT:-9090}:9090"]
    healthcheck:
      <<: *check
      test: [CMD, wget, -qO, /dev/null, "http://127.0.0.1:9090/-/ready"]

  alertmanager:
    <<: *container
    image: ${ALERTMANAGER_IMAGE:-prom/alertmanager:v0.34.1}
    entrypoint: [sh, -c, 'sh /etc/alertmanager/render.sh > /tmp/config.yml && exec alertmanager "$$@"', sh]
    command:
      - --config.file=/tmp/config.yml
      - --storage.path=/alertmanager
      - --cluster.listen-address=
      - --web.external-url=http://localhost:${ALERTMANAGER_PORT:-9093}
    environment:
      ALERT_WEBHOOK_URL: ${ALERT_WEBHOOK_URL:-}
      ALERT_WEBHOOK_FORMAT: ${ALERT_WEBHOOK_FORMAT:-}
    volumes: ["./deploy/alertmanager:/etc/alertmanager:ro", "alertmanager:/alertmanager"]
    ports: ["127.0.0.1:${ALERTMANAGER_PORT:-9093}:9093"]
    healthcheck:
      <<: *check
      test: [CMD, wget, -qO, /dev/null, "http://127.0.0.1:9093/-/ready"]

  grafana:
    <<: *container
    image: ${GRAFANA_IMAGE:-grafana/grafana:13.2.3}
    read_only: false
    environment:
      # Anyone on this machine may look, and nobody can log in, so there is no default password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_AUTH_BASIC_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/overview.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_PLUGINS_PREINSTALL_DISABLED: "true"
    volumes:
      - ./deploy/grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ./deploy/grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./deploy/grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    ports: ["127.0.0.1:${GRAFANA_PORT:-3000}:3000"]
    depends_on: [prometheus]
    healthcheck:
      <<: *check
      test: [CMD, wget, -qO, /dev/null, "http://127.0.0.1:3000/api/health"]

volumes:
  redis:
  trader:
  bots:
  recordings:
  prometheus:
  alertmanager:
  grafana:
