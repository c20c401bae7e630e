"""The CLOB's REST books."""

from collections.abc import Iterable

from polybus.sim import http
from polybus.sim.catalogue import SimCatalogue, SimMarket
from polybus.sim.faults import Faults
from polybus.sim.http import Reply, RequestCounter
from polybus.sim.matching import MatchingEngine

MAX_BOOKS = 500


class SimClob:
    """Answers `GET /book` and `POST /books`. Faults of the stream do not touch it."""

    def __init__(
        self, catalogue: SimCatalogue, engine: MatchingEngine, faults: Faults, requests: RequestCounter
    ) -> None:
        self._catalogue = catalogue
        self._engine = engine
        self._faults = faults
        self._requests = requests

    def book(self, token: str) -> Reply:
        if failure := self._failure("book"):
            return failure
        if not token:
            return http.error(400, "Invalid token id")
        text = self._summary(token)
        return Reply(200, text.encode()) if text else http.error(404, "No orderbook exists for the requested token id")

    def books(self, tokens: list[str]) -> Reply:
        if failure := self._failure("books"):
            return failure
        if len(tokens) > MAX_BOOKS:
            return http.error(400, "Payload exceeds the limit")
        # The venue does not keep the order of the request.
        texts = filter(None, map(self._summary, sorted(set(tokens))))
        return Reply(200, f"[{','.join(texts)}]".encode())

    def freeze_books(self, markets: Iterable[SimMarket]) -> dict[str, str]:
        """What a cache would hold of these markets now."""
        return {token: text for market in markets for token in market.tokens if (text := self._summary(token))}

    def _failure(self, route: str) -> Reply | None:
        self._requests.count(route)
        failing = self._faults.trigger("rest_error")
        return http.failure(failing.fault.status) if failing else None

    def _summary(self, token: str) -> str | None:
        market = self._catalogue.find(token)
        book = self._engine.book(market) if market and token in market.tokens else None
        if book is None:
            return None
        stale = self._faults.trigger("stale_rest", market=book.market.id, token=token)
        if stale and token in stale.kept:
            return stale.kept[token]
        return self._engine.rest_book(book, book.market.tokens.index(token))
