"""Subscribes to the books of a changing set of markets, for a service that needs a few of them and no `Feed`."""

from collections.abc import Callable, Set

from polybus.client.requests import typed_handler
from polybus.client.timeline import ClientClock
from polybus.client.tracker import Tracker
from polybus.client.views import MarketBook
from polybus.runtime.bus.connection import Bus, Subscription
from polybus.wire import subjects
from polybus.wire.books import BookMessage


class BookSubscriptions:
    """Its `tracker` has the books, without their records. `tracker.run` must be running."""

    def __init__(self, bus: Bus, heartbeat_secs: float, on_change: Callable[[MarketBook], None] | None = None) -> None:
        self._bus = bus
        self._subscriptions: dict[str, Subscription] = {}
        self._handler = typed_handler(BookMessage, self._receive)
        self.tracker = Tracker(
            bus,
            ClientClock(),
            heartbeat_secs,
            tops=False,
            pinned=lambda market: market in self._subscriptions,
            fetches_records=False,
            on_change=on_change,
        )

    @property
    def markets(self) -> Set[str]:
        return self._subscriptions.keys()

    def set_markets(self, markets: Set[str]) -> None:
        for market in self.markets - markets:
            self._bus.unsubscribe(self._subscriptions.pop(market))
            self.tracker.forget(market)
        for market in filter(subjects.is_part, markets - self.markets):
            subject = subjects.book(market=market)
            self._subscriptions[market] = self._bus.subscribe(subject, self._handler, self.tracker.on_loss)
            self.tracker.join(market)

    def _receive(self, message: BookMessage) -> None:
        if message.market in self._subscriptions:
            self.tracker.receive(message)
