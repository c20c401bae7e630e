"""Follows the few books that the desk needs."""

import asyncio
import contextlib
from collections.abc import Callable

import msgspec

from polybus.client import Replica
from polybus.runtime.service.runner import Service
from polybus.wire import subjects
from polybus.wire.books import BookMessage, Snapshot
from polybus.wire.errors import Failure

RETRY_SECS = 0.25

_decode = msgspec.json.Decoder(BookMessage).decode
_decode_reply = msgspec.json.Decoder(Snapshot | Failure).decode


class FollowedBooks:
    """Call `follow` a few times a second, and whenever the wanted markets change."""

    def __init__(self, service: Service, on_change: Callable[[str, Replica], None]) -> None:
        self._service, self._bus, self._now, self._on_change = service, service.bus, service.clock.now, on_change
        self._replicas: dict[str, Replica] = {}
        self._asking: set[Replica] = set()
        self._answered: set[str] = set()
        self._connection = 0

    def __len__(self) -> int:
        return len(self._replicas)

    def get(self, market: str) -> Replica | None:
        """None until the market's worker has answered, with a book or a refusal."""
        return self._replicas[market] if market in self._answered else None

    def follow(self, markets: set[str]) -> None:
        if self._connection != self._bus.connection:
            self._connection = self._bus.connection
            for replica in self._replicas.values():
                replica.lose()
        for market in self._replicas.keys() - markets:
            del self._replicas[market]
            self._answered.discard(market)
            self._bus.unsubscribe(subjects.book(market=market))
        for market in filter(subjects.is_part, markets - self._replicas.keys()):
            self._replicas[market] = Replica(self._service.settings.heartbeat_secs)
            self._bus.subscribe(subjects.book(market=market), self._receive)
        for market, replica in self._replicas.items():
            replica.tick(self._now())
            if replica.needs_snapshot and replica not in self._asking:
                self._asking.add(replica)
                self._service.spawn(self._ask(market, replica))

    def _receive(self, subject: str, payload: bytes, reply: str) -> None:
        message = _decode(payload)
        replica = self._replicas.get(message.market)
        if replica and replica.receive(message, self._now()) and not replica.needs_snapshot:
            self._answered.add(message.market)
            self._on_change(message.market, replica)

    async def _ask(self, market: str, replica: Replica) -> None:
        with contextlib.suppress(TimeoutError, msgspec.DecodeError):
            await self._bus.flush()  # the subscription must be in place before the snapshot is taken
            answer = _decode_reply(await self._bus.request(f"{subjects.GET_BOOK}.{market}", timeout=1))
            if self._replicas.get(market) is replica:
                self._answered.add(market)
                if isinstance(answer, Snapshot) and replica.reply(answer, self._now()):
                    self._on_change(market, replica)
        if replica.needs_snapshot:
            await asyncio.sleep(RETRY_SECS)
        self._asking.discard(replica)
