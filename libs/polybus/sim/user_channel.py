"""The user channel: when each event of an order or a trade is sent, and the faults that it meets."""

import random
from collections.abc import Callable

from polybus.runtime.config.sim import SimSettings
from polybus.sim.book import size_text
from polybus.sim.faults import Faults
from polybus.sim.timeline import Timeline
from polybus.sim.user_rows import UserRows
from polybus.sim.wallets import ZERO, Json, UserOrder, WalletTrade

AT_ONCE_CHANCE = 0.2
SLOW_CHANCE = 0.1
USUAL_DELAY_MS = (0, 5)
SLOW_DELAY_MS = (10, 60)
STALE_CANCELLATION_CHANCE = 0.5


class UserChannel:
    """With `quirks` each event has a delay of its own, so events pass each other and the reply to their request."""

    def __init__(self, settings: SimSettings, timeline: Timeline, faults: Faults, rows: UserRows) -> None:
        self.listeners: dict[Callable[[Json | None], None], str] = {}
        self._quirks, self._timeline, self._faults, self._rows = settings.quirks, timeline, faults, rows
        self._random = random.Random(f"user channel {settings.seed}")

    def publish_order(self, order: UserOrder, kind: str) -> None:
        event = {"event_type": "order", "type": kind, **self._rows.order(order)}
        announced = [trade for trade in order.trades if trade.announced_ms <= self._timeline.now]
        races_a_fill = kind == "CANCELLATION" and len(announced) < len(order.trades)
        if races_a_fill and self._quirks and self._random.random() < STALE_CANCELLATION_CHANCE:
            event["size_matched"] = size_text(sum((abs(trade.shares) for trade in announced), ZERO))
            self._publish(order.key, event, 0)
        else:
            self._publish(order.key, event, self._delay_ms())

    def publish_trade(self, trade: WalletTrade) -> float:
        """Returns the time at which the event is due."""
        event = {"event_type": "trade", **self._rows.trade(trade)}
        return self._timeline.now + self._publish(trade.order.key, event, self._delay_ms())

    def _publish(self, key: str, event: Json, delay_ms: float) -> float:
        """Returns the delay, with what a fault has added to it."""
        active = self._faults.trigger("user_event")
        if active is None:
            self._send(key, event, delay_ms)
            return delay_ms
        match active.fault.variant:
            case "cut":
                self._send(key, None, 0)
            case "delay":
                delay_ms += self._random.uniform(0, active.fault.ms)
                self._send(key, event, delay_ms)
            case "repeat":
                self._send(key, event, delay_ms)
                self._send(key, event, delay_ms + self._random.uniform(0, active.fault.ms))
            case "unknown_type":
                self._send(key, {"event_type": "account_notice", "id": event["id"], "owner": key}, delay_ms)
                self._send(key, event, delay_ms)
            case "unreadable" | "unknown_status" as variant:
                self._send(key, self._rows.spoiled(event, variant), delay_ms)
        return delay_ms

    def _send(self, key: str, message: Json | None, delay_ms: float) -> None:
        def deliver() -> None:
            for listener in [each for each, owner in self.listeners.items() if owner == key]:
                listener(message)

        if delay_ms:
            self._timeline.after(delay_ms, deliver)
        else:
            deliver()

    def _delay_ms(self) -> float:
        chance = self._random.random()
        if not self._quirks or chance < AT_ONCE_CHANCE:
            return 0
        is_slow = chance < AT_ONCE_CHANCE + SLOW_CHANCE
        return self._random.uniform(*(SLOW_DELAY_MS if is_slow else USUAL_DELAY_MS))
