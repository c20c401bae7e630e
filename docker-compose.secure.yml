# Passwords and TLS. Once: sh deploy/nats/make-secrets.sh
# Then: docker compose -f docker-compose.yml -f docker-compose.secure.yml up -d

x-secured: &secured
  environment:
    POLYBUS_NATS_URL: tls://nats:4222
    POLYBUS_NATS__USER: polybus
    POLYBUS_NATS__PASSWORD: ${NATS_SERVICE_PASSWORD:?run deploy/nats/make-secrets.sh}
    POLYBUS_NATS__TLS_CA_FILE: /config/certs/ca.pem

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
      CERT_FILE: "'/certs/server.pem'"
      KEY_FILE: "'/certs/server-key.pem'"
    volumes: ["${CONFIG_DIR:-.}/certs:/certs:ro"]

  discovery: *secured
  governor: *secured
  ingestor: *secured
  worker: *secured
  prices: *secured
  trader: *secured
  recorder: *secured
  gateway: *secured
