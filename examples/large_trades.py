"""A handler that runs inside the workers, and publishes each large trade with the quote that stood at the time.

PYTHONPATH=examples POLYBUS_HANDLERS__CLASSES=large_trades:LargeTrades polybus up --demo
"""

import json
import os
from decimal import Decimal


class LargeTrades:
    """Publishes on `mine.large_trades.<group>`. Set `LARGE_TRADE_DOLLARS` to say what is large."""

    def __init__(self):
        self.least = Decimal(os.environ.get("LARGE_TRADE_DOLLARS", "100"))
        self.live = {}

    def on_start(self, publish):
        self.publish = publish

    def on_snapshot(self, view, message):
        # A view changes in place, so keeping it is enough to have the current book.
        if view.status == "live":
            self.live[view.record.market] = view
        else:
            self.on_removed(view)

    on_price_change = on_status = on_snapshot

    def on_removed(self, view):
        self.live.pop(view.record.market, None)

    def on_trade(self, trade):
        view = self.live.get(trade.market)
        dollars = Decimal(trade.price) * Decimal(trade.size or 0)
        if view and dollars >= self.least:
            book = view.books[trade.token]
            body = {"slug": view.record.slug, "dollars": f"{dollars:f}", "bid": book.bid, "ask": book.ask}
            self.publish(f"mine.large_trades.{view.record.group}", json.dumps(body).encode())
