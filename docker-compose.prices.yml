# Reference prices; see docs/reference/prices.md. It goes on top of the others, with PRICES_CREDENTIALS_FILE in .env:
# docker compose -f docker-compose.yml -f docker-compose.prices.yml up -d

services:
  prices:
    # The file can be read only by its owner on the host, whose id we do not know.
    user: "0:0"
    cap_add: [DAC_OVERRIDE]
    secrets: [prices_credentials]
    environment:
      POLYBUS_PRICES__CREDENTIALS_FILE: /run/secrets/prices_credentials

secrets:
  prices_credentials:
    file: ${PRICES_CREDENTIALS_FILE:?set PRICES_CREDENTIALS_FILE in .env to the path of the credentials}
