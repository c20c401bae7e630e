"""The venue's own hosts."""

from typing import Final

REAL_URLS: Final = {
    "ws_url": "wss://ws-subscriptions-clob.polymarket.com/ws/market",
    "api_url": "https://clob.polymarket.com",
    "gamma_url": "https://gamma-api.polymarket.com",
}
