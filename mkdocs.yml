# The manual as a site. `make docs` builds it, through scripts/manual_site.py.
site_name: polybus
use_directory_urls: false
strict: true

theme:
  name: material
  font: false # the site makes no request to another host
  features: [content.code.copy, navigation.footer, navigation.sections]

markdown_extensions:
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } } # the anchors that GitHub makes

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - README.md
  - docs/concepts.md
  - Guides:
      - docs/guides/first-subscriber.md
      - docs/guides/real-history.md
      - docs/guides/market-maker.md
      - docs/guides/going-live.md
      - docs/guides/production.md
      - docs/guides/notebook.md
      - docs/guides/research.md
  - The feed:
      - docs/reference/client.md
      - docs/reference/messages.md
      - docs/reference/guarantees.md
      - docs/reference/markets.md
      - docs/reference/prices.md
      - docs/reference/recording.md
      - docs/reference/importing.md
      - docs/reference/handlers.md
      - docs/reference/gateway.md
  - Trading:
      - docs/reference/orders.md
      - docs/reference/live.md
      - docs/reference/bots.md
      - docs/reference/backtests.md
      - docs/reference/history.md
      - docs/reference/arbitrage.md
      - docs/reference/simulator.md
  - Operations:
      - docs/reference/notifications.md
      - docs/reference/monitoring.md
      - docs/reference/runbook.md
      - docs/reference/governor.md
      - docs/reference/performance.md
  - Look-up:
      - docs/reference/python.md
      - docs/reference/commands.md
      - docs/reference/configuration.md
      - CHANGELOG.md
  - Internals:
      - docs/internals/architecture.md
      - docs/internals/merging.md
      - docs/internals/polymarket.md
      - CONTRIBUTING.md
