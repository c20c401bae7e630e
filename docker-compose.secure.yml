# Passwords and TLS. Once: sh deploy/nats/make-secrets.sh
# Then: docker compose -f docker-compose.yml -f docker-compose.secure.yml up -d

x-secured: &secured
  POLYBUS_NATS_URL: tls://nats:4222
  POLYBUS_NATS__TLS_CA_FILE: /config/certs/ca.pem
  # Every service gets the variables of .env, so the passwords among them are blanked.
  NATS_SERVICE_PASSWORD: ""
  NATS_TRADER_PASSWORD: ""
  NATS_WORKER_PASSWORD: ""
  NATS_FEED_PASSWORD: ""
  NATS_GATEWAY_PASSWORD: ""
  NATS_RECORDER_PASSWORD: ""
  NATS_NOTIFIER_PASSWORD: ""
  NATS_BOTS_PASSWORD: ""
  REDIS_PASSWORD: ""

services:
  nats:
    command: [nats-server, --config, /etc/nats/secure.conf]
    # The key can be read only by its owner on the host, whose id we do not know.
    user: "0:0"
    cap_add: [DAC_OVERRIDE]
    environment:
      SERVICE_PASSWORD: "'${NATS_SERVICE_PASSWORD:?run deploy/nats/make-secrets.sh}'"
      CONSUMER_PASSWORD: "'${NATS_CONSUMER_PASSWORD:?run deploy/nats/make-secrets.sh}'"
      TRADER_PASSWORD: "'${NATS_TRADER_PASSWORD:?run deploy/nats/make-secrets.sh}'"
      WORKER_PASSWORD: "'${NATS_WORKER_PASSWORD:?run deploy/nats/make-secrets.sh}'"
      FEED_PASSWORD: "'${NATS_FEED_PASSWORD:?run deploy/nats/make-secrets.sh}'"
      GATEWAY_PASSWORD: "'${NATS_GATEWAY_PASSWORD:?run deploy/nats/make-secrets.sh}'"
      RECORDER_PASSWORD: "'${NATS_RECORDER_PASSWORD:?run deploy/nats/make-secrets.sh}'"
      NOTIFIER_PASSWORD: "'${NATS_NOTIFIER_PASSWORD:?run deploy/nats/make-secrets.sh}'"
      BOTS_PASSWORD: "'${NATS_BOTS_PASSWORD:?run deploy/nats/make-secrets.sh}'"
      CERT_FILE: "'/certs/server.pem'"
      KEY_FILE: "'/certs/server-key.pem'"
    volumes: ["${CONFIG_DIR:-.}/certs:/certs:ro"]

  discovery: &feed
    environment:
      <<: *secured
      POLYBUS_NATS__PASSWORD: ${NATS_FEED_PASSWORD:?run deploy/nats/make-secrets.sh}

  governor: *feed
  ingestor: *feed
  prices: *feed

  worker:
    environment:
      <<: *secured
      POLYBUS_NATS__PASSWORD: ${NATS_WORKER_PASSWORD:?run deploy/nats/make-secrets.sh}

  trader:
    environment:
      <<: *secured
      POLYBUS_NATS__PASSWORD: ${NATS_SERVICE_PASSWORD:?run deploy/nats/make-secrets.sh}
      POLYBUS_NATS__USER: polybus

  bots:
    environment:
      <<: *secured
      POLYBUS_NATS__PASSWORD: ${NATS_BOTS_PASSWORD:?run deploy/nats/make-secrets.sh}
      POLYBUS_NATS__BOT_PASSWORD: ${NATS_TRADER_PASSWORD:?run deploy/nats/make-secrets.sh}

  notify:
    environment:
      <<: *secured
      POLYBUS_NATS__PASSWORD: ${NATS_NOTIFIER_PASSWORD:?run deploy/nats/make-secrets.sh}

  recorder:
    environment:
      <<: *secured
      POLYBUS_NATS__PASSWORD: ${NATS_RECORDER_PASSWORD:?run deploy/nats/make-secrets.sh}
      POLYBUS_REDIS_URL: redis://redis:6379 # it does not use Redis

  gateway:
    environment:
      <<: *secured
      POLYBUS_NATS__PASSWORD: ${NATS_GATEWAY_PASSWORD:?run deploy/nats/make-secrets.sh}
      POLYBUS_REDIS_URL: redis://redis:6379 # it does not use Redis
