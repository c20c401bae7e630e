"""What the venue says of orders and trades, in rows and events. Without `quirks` it is the exact truth."""

import random
from decimal import Decimal

from polybus.runtime.config.sim import SimSettings
from polybus.sim.book import size_text
from polybus.sim.wallets import MICRO, Json, UserOrder, WalletTrade

BLANK_UNNEEDED_CHANCE = 0.3
BLANK_MATCHED_CHANCE = 0.05
BLANK_PENDING_CHANCE = 0.1
STATUS_REASON_CHANCE = 0.3
STATUS_PREFIX_CHANCE = 0.3
NEW_FIELD_CHANCE = 0.1
CANCEL_REASONS = ("USER_REQUEST", "order was removed from the book")
UNKNOWN_STATUS = "UNDER_REVIEW"


class UserRows:
    """Each call gives a new object, and draws its blanks anew."""

    def __init__(self, settings: SimSettings) -> None:
        self._quirks = settings.quirks
        self._random = random.Random(f"rows {settings.seed}")

    def order(self, order: UserOrder) -> Json:
        row = order.json() | {"size_matched": size_text(_reported_matched(order))}
        if order.status == "CANCELED" and self._happens(STATUS_REASON_CHANCE):
            row["status"] = f"CANCELED_{self._random.choice(CANCEL_REASONS)}"
        if self._happens(BLANK_MATCHED_CHANCE):
            self._blank(row, "size_matched")
        self._blank_some(row, "created_at", "expiration")
        return self._with_new_field(row)

    def trade(self, trade: WalletTrade) -> Json:
        """As on the user channel."""
        makers = [
            maker | {"price": price}
            for maker, price in zip(trade.json["maker_orders"], trade.maker_prices, strict=True)
        ]
        row = trade.json | {"maker_orders": makers}
        if trade.blank_while_pending and row["status"] == "MATCHED":
            self._blank(row, "size", "price")
            for maker in makers:
                self._blank(maker, "matched_amount", "price")
        for maker in makers:
            self._blank_some(maker, "fee_rate_bps")
        self._blank_some(row, "fee_rate_bps", "bucket_index", "last_update")
        return self._with_new_field(row)

    def listed_trade(self, trade: WalletTrade) -> Json:
        """As in `/data/trades`, where a status may have a prefix."""
        row = self.trade(trade)
        if self._happens(STATUS_PREFIX_CHANCE):
            row["status"] = f"TRADE_STATUS_{row['status']}"
        return row

    def draw_blank_while_pending(self) -> bool:
        """Whether a new trade's size and price are withheld until it is confirmed."""
        return self._happens(BLANK_PENDING_CHANCE)

    def spoiled(self, row: Json, variant: str) -> Json:
        """A row or an event under the fault variant `unknown_status` or `unreadable`."""
        if variant == "unknown_status":
            return row | {"status": UNKNOWN_STATUS}
        if self._random.getrandbits(1):
            return row | {"id": None, "status": 7}
        numbers = [name for name in ("price", "size", "size_matched", "maker_orders") if name in row]
        return row | dict.fromkeys(numbers, "unavailable")

    def _blank(self, row: Json, *names: str) -> None:
        for name in names:
            form = self._random.choice(("empty", "empty", "null", "absent"))
            if form == "absent":
                del row[name]
            else:
                row[name] = "" if form == "empty" else None

    def _blank_some(self, row: Json, *names: str) -> None:
        self._blank(row, *(name for name in names if self._happens(BLANK_UNNEEDED_CHANCE)))

    def _with_new_field(self, row: Json) -> Json:
        if self._happens(NEW_FIELD_CHANCE):
            row["routing"] = {"shard": self._random.randrange(8), "flags": []}
        return row

    def _happens(self, chance: float) -> bool:
        return self._quirks and self._random.random() < chance


def _reported_matched(order: UserOrder) -> Decimal:
    """It is 0 only if nothing has matched, and never more than the shares that were ordered."""
    if not order.matched:
        return order.matched
    reported = max(order.matched + order.matched_error, MICRO)
    return min(reported, order.size) if order.amount is None else reported
