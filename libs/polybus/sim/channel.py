"""The market channel: its sockets, what they ask for, and who is sent which event."""

import random
from collections import Counter, deque
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

import msgspec

from polybus.sim import frames
from polybus.sim.catalogue import SimCatalogue, SimMarket
from polybus.sim.connection import ABNORMAL, Connection
from polybus.sim.faults import Faults, corrupted, loses
from polybus.sim.frames import CUSTOM_KINDS, Frame
from polybus.sim.numbering import SequenceCounters, with_bad_numbers
from polybus.sim.timeline import Timeline

MAX_TOKENS = 500
MAX_REQUEST_CHARS = 65_536
IDLE_MS = 125_000
OPENING_DELAY_MS = 20
REPEAT_CHANCE = 0.01
RECORDS_KEPT = 10_000


class Refusal(NamedTuple):
    """A dial that failed at the handshake, with this HTTP status."""

    status: int


class Dial(NamedTuple):
    """When a dial came, and its HTTP status: 101 if it was taken."""

    ms: int
    status: int


class SocketClose(NamedTuple):
    """When and how a socket ended."""

    ms: int
    socket: int
    code: int


class _Request(msgspec.Struct):
    assets_ids: list[str]
    type: Literal["market"] | None = None
    operation: Literal["subscribe", "unsubscribe"] | None = None
    custom_feature_enabled: bool = False


class Channel:
    """All sockets. `provocations` counts requests that break the venue's rules."""

    def __init__(
        self,
        timeline: Timeline,
        catalogue: SimCatalogue,
        faults: Faults,
        numbering: SequenceCounters,
        opening_book: Callable[[SimMarket, int], Frame | None],
        quirks: bool,
    ) -> None:
        self.connections: dict[int, Connection] = {}
        self.dials: deque[Dial] = deque(maxlen=RECORDS_KEPT)
        self.closes: deque[SocketClose] = deque(maxlen=RECORDS_KEPT)
        self.provocations: Counter[str] = Counter()
        self.newest_socket = 0
        self.opening_books = 0
        self.listeners: dict[str, list[Connection]] = {}
        self._timeline = timeline
        self._catalogue = catalogue
        self._faults = faults
        self._numbering = numbering
        self._opening_book = opening_book
        self._books_built_ms = 0.0
        self._quirks = quirks
        self._random = random.Random(f"channel {catalogue.seed}")
        timeline.every(5000, self._drop_idle)

    def connect(self) -> Connection | Refusal:
        refusal = self._faults.trigger("refuse")
        self.dials.append(Dial(self._timeline.ms, refusal.fault.status if refusal else 101))
        if refusal:
            return Refusal(refusal.fault.status)
        self.newest_socket += 1
        connection = Connection(self.newest_socket, self._timeline, self._faults, self._receive, self._forget)
        self.connections[connection.id] = connection
        return connection

    def publish(self, market: str, events: Iterable[Frame], *, repeatable: bool = False) -> None:
        """Send a market's events to the sockets that hold it. A `repeatable` burst is harmless if sent twice."""
        listeners = list(self.listeners.get(market, ()))
        received: dict[Connection, list[str]] = {each: [] for each in listeners}
        for event in events:
            for connection, text in self._deliver(market, event, listeners).items():
                received[connection].append(text)
        if repeatable and self._quirks:
            for connection, texts in received.items():
                if self._random.random() < REPEAT_CHANCE:
                    for text in self._random.choice((texts[-1:], texts, texts[::-1])):
                        connection.send(frames.swapped(text))

    def broadcast(self, market: str, event: Frame) -> None:
        self._deliver(market, event, list(self.connections.values()))

    def note_resolved(self, market: SimMarket) -> None:
        """Close the sockets that now hold only resolved tokens."""
        for connection in self.listeners.pop(market.id, ()):
            connection.resolved.update(connection.tokens.intersection(market.tokens))
            self._close_if_all_resolved(connection)

    def _deliver(self, market: str, event: Frame, sockets: list[Connection]) -> dict[Connection, str]:
        """Send one event, and return its text for each socket that got it. It is numbered before it can be lost."""
        custom = event.kind in CUSTOM_KINDS
        texts = {}
        for each in sockets:
            if not each.overfull and (each.custom or not custom) and (not event.token or event.token in each.tokens):
                text = self._numbering.text_for(each.id, market, event)
                if market not in each.silenced:
                    texts[each] = text
        if self._faults.active:
            self._apply_faults(market, event, texts)
        for connection, text in texts.items():
            connection.send(text)
        return texts

    def _apply_faults(self, market: str, event: Frame, texts: dict[Connection, str]) -> None:
        """Remove or alter `texts`. A fault hits the same event on every socket that it covers."""
        faults = self._faults
        candidates = faults.covering("freeze", market=market)
        candidates += [each for each in faults.covering("lose", market=market) if loses(each.fault, event.kind)]
        if event.leads_burst:
            candidates += faults.covering("lose_in_burst", market=market)
        if event.kind == "price_change":
            candidates += faults.covering("corrupt", market=market)
        if event.kind in ("price_change", "book"):
            candidates += faults.covering("bad_numbers", market=market)
        for active in candidates:
            fault, hit = active.fault, [each for each in texts if active.covers(each.id, None, None)]
            if hit and faults.trigger_one(active):
                for connection in hit:
                    text = texts.pop(connection)
                    if fault.kind == "corrupt":
                        connection.send(corrupted(text, fault.variant))
                    elif fault.kind == "bad_numbers":
                        texts[connection] = with_bad_numbers(text, fault.variant)

    def _receive(self, connection: Connection, text: str) -> None:
        if text == "PING":
            self._ping(connection)
            return
        if len(text) > MAX_REQUEST_CHARS:
            self.provocations["huge_frame"] += 1
            connection.close(1009, "message too big")
            return
        try:
            request = msgspec.json.decode(text, type=_Request)
        except (msgspec.DecodeError, RecursionError):
            self._reject(connection, "INVALID MESSAGE")
            return
        is_first = request.operation is None
        if is_first and request.type is None:
            self._reject(connection, "INVALID MESSAGE")
        elif is_first == connection.subscribed:
            self._reject(connection, "INVALID OPERATION")
        elif request.operation == "unsubscribe":
            self._unsubscribe(connection, request.assets_ids)
        else:
            self._subscribe(connection, request)

    def _reject(self, connection: Connection, answer: str) -> None:
        self.provocations[answer.lower().replace(" ", "_")] += 1
        connection.send(answer)

    def _ping(self, connection: Connection) -> None:
        connection.pings += 1
        if connection.subscribed:
            connection.send("PONG")
        else:
            self.provocations["early_ping"] += 1
            connection.close(1008, "invalid subscription payload")

    def _subscribe(self, connection: Connection, request: _Request) -> None:
        fresh = [token for token in dict.fromkeys(request.assets_ids) if token not in connection.tokens]
        connection.custom = request.custom_feature_enabled
        if connection.subscribed and not fresh:
            connection.send("NO NEW ASSETS")
            return
        connection.subscribed = True
        connection.tokens.update(fresh)
        if len(connection.tokens) > MAX_TOKENS:
            self.provocations["too_many_tokens"] += 1
            connection.overfull = True
            connection.tokens.difference_update(fresh)
            return
        wanted = [(market, market.tokens.index(token)) for token in fresh if (market := self._market_of(token))]
        for market, outcome in wanted:
            connection.silenced.discard(market.id)
            if market.winner is not None and not market.closed_quietly:
                connection.resolved.add(market.tokens[outcome])
            elif connection not in self.listeners.setdefault(market.id, []):
                self.listeners[market.id].append(connection)
        if connection.holds_only_resolved:
            self.provocations["resolved_set"] += 1
        self._numbering.subscribe(connection.id, fresh)
        self.opening_books += len(wanted)
        # Deltas flow from now, so some of them precede the opening books.
        delay = self._random.uniform(0, OPENING_DELAY_MS) if self._quirks else 0
        if slow := self._faults.trigger("slow_books", connection.id):
            self._books_built_ms = max(self._books_built_ms, self._timeline.now) + slow.fault.ms * len(wanted)
            delay = self._books_built_ms - self._timeline.now
        if delay:
            self._timeline.after(delay, lambda: self._open(connection, wanted))
        else:
            self._open(connection, wanted)

    def _open(self, connection: Connection, wanted: list[tuple[SimMarket, int]]) -> None:
        if connection.overfull or connection.close_code is not None:
            return
        books = [text for market, outcome in wanted if (text := self._opening(connection, market, outcome))]
        frozen = any(each.fault.market is None for each in self._faults.covering("freeze", connection.id))
        if not frozen:
            connection.send(f"[{','.join(books)}]\n", first=bool(self._faults.trigger("eager_book", connection.id)))
        self._close_if_all_resolved(connection)

    def _opening(self, connection: Connection, market: SimMarket, outcome: int) -> str | None:
        token, faults = market.tokens[outcome], self._faults
        book = self._opening_book(market, outcome) if token in connection.tokens else None
        if book is None:
            return None
        where = connection.id, market.id, token
        lost = faults.trigger("freeze", connection.id, market.id) or faults.trigger("withhold_book", *where)
        if not lost and (stale := faults.trigger("stale_book", *where)):
            book = book._replace(text=stale.kept.get(token, book.text))
        text = self._numbering.text_for(connection.id, market.id, book)
        if lost:
            return None
        bad = faults.trigger("bad_numbers", connection.id, market.id)
        return with_bad_numbers(text, bad.fault.variant) if bad else text

    def _unsubscribe(self, connection: Connection, tokens: list[str]) -> None:
        if not self._faults.trigger("ignore_unsubscribe", connection.id):
            connection.tokens.difference_update(tokens)
            connection.resolved.difference_update(tokens)
            self._stop_listening(connection, tokens, connection.tokens)

    def _forget(self, connection: Connection) -> None:
        del self.connections[connection.id]
        self._numbering.forget_socket(connection.id)
        self.closes.append(SocketClose(self._timeline.ms, connection.id, connection.close_code or ABNORMAL))
        self._stop_listening(connection, connection.tokens, set())

    def _stop_listening(self, connection: Connection, tokens: Iterable[str], still_held: set[str]) -> None:
        for market in filter(None, map(self._market_of, tokens)):
            listeners = self.listeners.get(market.id, [])
            if connection in listeners and still_held.isdisjoint(market.tokens):
                listeners.remove(connection)
                connection.silenced.discard(market.id)
                if not listeners:
                    del self.listeners[market.id]

    def _market_of(self, token: str) -> SimMarket | None:
        market = self._catalogue.find(token)
        return market if market and token in market.tokens else None

    def _close_if_all_resolved(self, connection: Connection) -> None:
        if connection.holds_only_resolved:
            connection.close_after_queue(1000, "all subscribed assets resolved")

    def _drop_idle(self) -> None:
        for connection in list(self.connections.values()):
            if self._timeline.now - connection.active_ms >= IDLE_MS:
                connection.close(ABNORMAL)
