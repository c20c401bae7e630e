"""The CLOB's REST books."""

from collections.abc import Iterable

from polybus.sim import reply
from polybus.sim.catalogue import Catalogue
from polybus.sim.faults import Faults
from polybus.sim.floor import Floor
from polybus.sim.listing import Market
from polybus.sim.meter import Meter
from polybus.sim.reply import Reply

MAX_BOOKS = 500


class Clob:
    """Answers `GET /book` and `POST /books`. Faults of the stream do not touch it."""

    def __init__(self, catalogue: Catalogue, floor: Floor, faults: Faults, meter: Meter) -> None:
        self._catalogue = catalogue
        self._floor = floor
        self._faults = faults
        self._meter = meter

    def book(self, token: str) -> Reply:
        if failure := self._failure("book"):
            return failure
        if not token:
            return reply.error(400, "Invalid token id")
        text = self._summary(token)
        return Reply(200, text.encode()) if text else reply.error(404, "No orderbook exists for the requested token id")

    def books(self, tokens: list[str]) -> Reply:
        if failure := self._failure("books"):
            return failure
        if len(tokens) > MAX_BOOKS:
            return reply.error(400, "Payload exceeds the limit")
        # The venue does not keep the order of the request.
        texts = filter(None, map(self._summary, sorted(set(tokens))))
        return Reply(200, f"[{','.join(texts)}]".encode())

    def freeze_books(self, markets: Iterable[Market]) -> dict[str, str]:
        """What a cache would hold of these markets now."""
        return {token: text for market in markets for token in market.tokens if (text := self._summary(token))}

    def _failure(self, route: str) -> Reply | None:
        self._meter.count(route)
        failing = self._faults.strike("rest_error")
        return reply.failure(failing.fault.status) if failing else None

    def _summary(self, token: str) -> str | None:
        market = self._catalogue.find(token)
        book = self._floor.book(market) if market and token in market.tokens else None
        if book is None:
            return None
        stale = self._faults.strike("stale_rest", market=book.market.id, token=token)
        if stale and token in stale.kept:
            return stale.kept[token]
        return self._floor.rest_book(book, book.market.tokens.index(token))
