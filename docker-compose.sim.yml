# The same cluster on the simulated venue: docker compose -f docker-compose.yml -f docker-compose.sim.yml up -d
# A project of its own, so that made-up prices never reach the real ledger or recordings.
name: polybus-sim

x-simulated: &simulated
  environment:
    POLYBUS_EXCHANGE: polymarket
    POLYBUS_EXCHANGE_CONFIG__CONNECTIONS__WS_URL: ws://sim:8900/ws/market
    POLYBUS_EXCHANGE_CONFIG__CONNECTIONS__API_URL: http://sim:8900/clob
    POLYBUS_EXCHANGE_CONFIG__CONNECTIONS__GAMMA_URL: http://sim:8900/gamma
    no_proxy: sim
    # The names in the user's own configuration belong to the real venue.
    POLYBUS_FOLLOW__MARKETS: "[]"
    POLYBUS_FOLLOW__EVENTS: "[]"
    POLYBUS_FOLLOW__SERIES: ${POLYBUS_SIM__SERIES:-btc-updown-5m}
    POLYBUS_PRICES__CREDENTIALS_FILE: ""
    POLYBUS_RECORDER__GROUPS: "[]"
    POLYBUS_RECORDER__MAX_TOTAL_GB: "0.5"
    # A made-up halt should not wake whoever watches the real cluster.
    POLYBUS_NOTIFY__URLS: ${SIM_NOTIFY_URLS:-[]}

services:
  sim:
    extends: {file: docker-compose.yml, service: gateway}
    command: [sim]
    environment:
      POLYBUS_SIM__HOST: 0.0.0.0
      POLYBUS_SIM__PORT: "8900"
      POLYBUS_SIM__SERIES: ${POLYBUS_SIM__SERIES:-btc-updown-5m}
      POLYBUS_SIM__PLANT_EVERY_SECS: ${POLYBUS_SIM__PLANT_EVERY_SECS:-10}
    ports: !override ["127.0.0.1:${SIM_PORT:-8900}:8900"]

  discovery: *simulated
  governor: *simulated
  ingestor: *simulated
  worker: *simulated
  prices: *simulated
  trader: *simulated
  bots: *simulated
  notify: *simulated
  recorder: *simulated
  gateway: *simulated

  alertmanager:
    environment:
      # A made-up outage should not wake whoever watches the real cluster.
      ALERT_WEBHOOK_URL: ${SIM_ALERT_WEBHOOK_URL:-}
