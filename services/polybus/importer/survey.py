"""The first reading of the input: which markets and prices it has, and which stretches of it are unbroken."""

from collections.abc import Iterable, Set
from contextlib import suppress
from dataclasses import dataclass, field

from polybus.exchange import stream
from polybus.exchange.prices import PriceKey, Ticks
from polybus.exchange.stream import BadEvent, Codec, Event
from polybus.importer.spool import Spool, Spooled
from polybus.wire.subjects import is_part

Frame = tuple[int, bytes | list[str]]
"""A time and a frame. In place of an unreadable one stand the markets that it names, if it names any."""
PriceFrame = tuple[int, bytes]


@dataclass(slots=True)
class SeenMarket:
    """What the whole input says of a market."""

    first_us: int
    last_us: int
    tick_size: str | None = None
    """That of its first event, if that is a book which states one."""
    tokens: list[str] = field(default_factory=list)
    least_lag_us: int | None = None
    """How far the capture's clock is ahead of the venue's, at most."""
    resolved_us: int | None = None
    winner: str | None = None

    def note_tokens(self, tokens: list[str]) -> None:
        self.tokens = list(dict.fromkeys(filter(is_part, self.tokens + tokens)))[:2]


@dataclass(slots=True)
class Carried:
    """What one stretch has of a market."""

    last_ms: int = 0
    tokens_with_books: set[str] = field(default_factory=set)


@dataclass
class Stretch:
    """Frames of one socket in one file, with no sign of an interruption between them."""

    start_us: int
    end_us: int
    prices: Spooled[PriceFrame]
    parts: list[Spooled[Frame]]
    """Each is in order of time, and has markets of its own."""
    is_table: bool = False
    lines: int = 0
    markets: dict[str, Carried] = field(default_factory=dict)
    interruption: str | None = None
    """Why it ends, unless its file merely does."""

    @property
    def mean_step_us(self) -> float:
        return (self.end_us - self.start_us) / max(self.lines - 1, 1)

    def flush(self) -> None:
        self.prices.flush()
        for part in self.parts:
            part.flush()


class Survey:
    """With `only`, it keeps the frames of those markets alone."""

    def __init__(self, spool: Spool, codec: Codec, only: Set[str] | None) -> None:
        self.stretches: list[Stretch] = []
        self.markets: dict[str, SeenMarket] = {}
        self.providers: dict[PriceKey, set[str]] = {}
        self.only = only
        self._spool, self._codec = spool, codec

    @property
    def frames(self) -> int:
        """How many were kept, apart from prices."""
        return sum(part.length for stretch in self.stretches for part in stretch.parts)

    def begin_stretch(self, at_us: int) -> Stretch:
        self.stretches.append(stretch := Stretch(at_us, at_us, Spooled(self._spool, PriceFrame), []))
        self.begin_part(stretch)
        return stretch

    def begin_part(self, stretch: Stretch) -> None:
        stretch.parts.append(Spooled(self._spool, Frame))

    def add_frame(self, stretch: Stretch, at_us: int, frame: bytes, events: Iterable[Event]) -> None:
        is_wanted = False
        for event in events:
            if event.kind <= stream.RESOLVED or event.kind == stream.BROKEN:
                is_wanted |= self._note(stretch, at_us, event)
        if is_wanted:
            stretch.parts[-1].append((at_us, frame), len(frame))

    def add_unreadable(self, stretch: Stretch, markets: list[str]) -> None:
        stretch.parts[-1].append((stretch.end_us, markets), 100)

    def add_prices(self, stretch: Stretch, at_us: int, frame: bytes, ticks: Ticks) -> None:
        self.providers.setdefault(ticks.key, set()).add(ticks.provider)
        stretch.prices.append((at_us, frame), len(frame))

    def _note(self, stretch: Stretch, at_us: int, event: Event) -> bool:
        """Returns whether the event is wanted."""
        name, kind = event.market, event.kind
        if (market := self.markets.get(name)) is None:
            if (self.only is not None and name not in self.only) or not is_part(name):
                return False
            market = self.markets[name] = SeenMarket(at_us, at_us, self._tick_size(event))
        if at_us > market.last_us:
            market.last_us = at_us
        elif at_us < market.first_us:
            market.first_us, market.tick_size = at_us, self._tick_size(event)
        if kind == stream.RESOLVED:
            self._note_resolution(market, at_us, event)
        if kind > stream.OPENING:
            return True
        if (carried := stretch.markets.get(name)) is None:
            carried = stretch.markets[name] = Carried()
        if event.ms > carried.last_ms:
            carried.last_ms = event.ms
        if kind != stream.DELTA:
            carried.tokens_with_books.add(event.token)
        elif market.least_lag_us is None or at_us - 1000 * event.ms < market.least_lag_us:
            market.least_lag_us = at_us - 1000 * event.ms
        if len(market.tokens) < 2:
            market.note_tokens([change[0] for change in event.changes or ()] or [event.token])
        return True

    def _note_resolution(self, market: SeenMarket, at_us: int, event: Event) -> None:
        with suppress(BadEvent):
            market.winner = self._codec.notice(event.raw).winner
            market.resolved_us = min(at_us, market.resolved_us or at_us)

    def _tick_size(self, event: Event) -> str | None:
        with suppress(BadEvent):
            if event.kind == stream.OPENING:
                return self._codec.book(event.raw).tick_size
        return None
