# Merges, splits and redemptions; see docs/guides/going-live.md. It goes on top of the live file, with RELAYER_KEY_FILE in .env:
# docker compose -f docker-compose.yml -f docker-compose.secure.yml -f docker-compose.live.yml -f docker-compose.relayer.yml up -d --build

services:
  trader:
    secrets: [relayer_key]
    environment:
      POLYBUS_LIVE__RELAYER_KEY_FILE: /run/secrets/relayer_key

secrets:
  relayer_key:
    file: ${RELAYER_KEY_FILE:?set RELAYER_KEY_FILE in .env to the path of the relayer key file}
