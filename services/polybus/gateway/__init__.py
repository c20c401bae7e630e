"""The web page and the read-only HTTP API."""
