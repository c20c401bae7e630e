# Real orders; see docs/guides/going-live.md. It goes on top of the secure file, with LIVE_KEY_FILE in .env:
# docker compose -f docker-compose.yml -f docker-compose.secure.yml -f docker-compose.live.yml up -d --build

services:
  redis:
    # Every write is on disk before it is answered. Workers may read the registry, and nothing else.
    command: >-
      redis-server --dir /data --appendonly yes --appendfsync always --save "" --protected-mode no
      --requirepass "${REDIS_PASSWORD:?run deploy/nats/make-secrets.sh}"
      --user worker on ">${REDIS_WORKER_PASSWORD:?run deploy/nats/make-secrets.sh}"
      "~polybus:[0-9]*" +@read +@connection +multi +exec +evalsha "+script|load" -@dangerous

  discovery:
    build:
      args:
        EXTRAS: ${EXTRAS:-nkeys},live

  worker:
    # Workers run your handlers, so they get a Redis login of their own.
    environment:
      POLYBUS_REDIS_URL: redis://worker:${REDIS_WORKER_PASSWORD:?run deploy/nats/make-secrets.sh}@redis:6379

  trader:
    # The key can be read only by its owner on the host, whose id we do not know.
    user: "0:0"
    cap_add: [DAC_OVERRIDE]
    secrets: [live_key]
    environment:
      POLYBUS_LIVE__KEY_FILE: /run/secrets/live_key

secrets:
  live_key:
    file: ${LIVE_KEY_FILE:?set LIVE_KEY_FILE in .env to the path of the key file}
