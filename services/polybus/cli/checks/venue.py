"""The checks of `doctor` that concern the venue: whether it can be reached, and behaves as we assume."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field

import aiohttp
from websockets import ClientConnection, WebSocketException, connect

from polybus.book import BadNumber, Book, exact_price, exact_size
from polybus.cli.checks.verdict import Verdict, judge
from polybus.exchange.catalogue import CatalogueError
from polybus.exchange.factory import load_exchange
from polybus.exchange.protocol import Exchange
from polybus.exchange.stream import DELTA, OPENING, PONG, BadEvent, Event
from polybus.runtime.config import Settings
from polybus.runtime.web import USER_AGENT, http_session
from polybus.wire.market import Market

MARKETS = 10
ANSWER_SECS = 5.0
SETTLE_SECS = 0.5
MAX_EVENTS = 500_000
MAX_OFFSET_MS = 1000

_NETWORK = "Check the network, HTTPS_PROXY and exchange_config.connections.{}. `polybus up --demo` needs no venue."
_CHANGED = "The venue may have changed. {}"


@dataclass
class Tap:
    """What one socket has sent."""

    socket: ClientConnection
    events: list[Event] = field(default_factory=list)
    least_delay_ms: int | None = None

    def of(self, kind: int, since: int = 0) -> list[Event]:
        return [event for event in self.events[since:] if event.kind == kind]

    def opened(self, since: int = 0) -> set[str]:
        return {event.token for event in self.of(OPENING, since)}

    async def read(self, split: Callable[[bytes], list[Event]]) -> None:
        with contextlib.suppress(WebSocketException):
            while len(self.events) < MAX_EVENTS:
                for event in split(await self.socket.recv(False)):
                    self.events.append(event)
                    delay = time.time_ns() // 10**6 - event.ms
                    if event.kind == DELTA and (self.least_delay_ms is None or delay < self.least_delay_ms):
                        self.least_delay_ms = delay


async def examine_venue(settings: Settings, secs: float) -> list[Verdict]:
    exchange = load_exchange(settings.exchange)
    async with http_session() as http:
        catalogue, markets = await _catalogue(exchange, settings, http)
        verdicts = [catalogue, *([await _rest(exchange, settings, http, markets)] if markets else [])]
    url = settings.exchange_config.connections.ws_url
    try:
        async with _tap(exchange, url) as first, _tap(exchange, url) as second:
            verdicts.append(Verdict("socket", "ok", url))
            if markets:
                return verdicts + await _assumptions(exchange, markets, first, second, secs)
    except (OSError, WebSocketException, ImportError, ValueError) as error:
        verdicts.append(Verdict("socket", "fail", f"{url}: {str(error) or 'no answer'}", _NETWORK.format("ws_url")))
    return [*verdicts, Verdict("clock", "skip", "it is measured against the venue's stream")]


async def _catalogue(
    exchange: Exchange, settings: Settings, http: aiohttp.ClientSession
) -> tuple[Verdict, list[Market]]:
    url, fix = settings.exchange_config.connections.gamma_url, _NETWORK.format("gamma_url")
    try:
        async with asyncio.timeout(3 * ANSWER_SECS):
            page = await anext(exchange.catalogue(settings, http).scan(most_traded=True), None) or []
    except (CatalogueError, TimeoutError) as error:
        return Verdict("Gamma", "fail", str(error) or f"{url}: no answer", fix), []
    markets = [listing.record for listing in page if not listing.ended and not listing.obstacle]
    simulated = ", SIMULATED" if any(market.source == "sim" for market in markets) else ""
    detail = f"{url}: {len(markets)} open markets on the first page{simulated}"
    return judge("Gamma", bool(markets), detail, fix), markets[:MARKETS]


async def _rest(exchange: Exchange, settings: Settings, http: aiohttp.ClientSession, markets: list[Market]) -> Verdict:
    url, tokens = settings.exchange_config.connections.api_url, _tokens(markets)
    fix = "Without it, a market that goes silent on every socket is not found. " + _NETWORK.format("api_url")
    try:
        times = await exchange.book_times(settings, http, tokens)
    except (aiohttp.ClientError, OSError, ValueError) as error:
        return Verdict("REST books", "fail", f"{url}: {str(error) or 'no answer'}", fix)
    return judge("REST books", bool(times), f"{url}: {len(times)} of {len(tokens)} books", fix)


@contextlib.asynccontextmanager
async def _tap(exchange: Exchange, url: str) -> AsyncIterator[Tap]:
    async with connect(
        url,
        compression=None,
        ping_interval=None,
        open_timeout=ANSWER_SECS,
        close_timeout=0.2,
        max_size=exchange.limits.max_frame_bytes,
        user_agent_header=USER_AGENT,
    ) as socket:
        tap = Tap(socket)
        reading = asyncio.create_task(tap.read(exchange.codec().split))
        try:
            yield tap
        finally:
            reading.cancel()


def _tokens(markets: list[Market]) -> list[str]:
    return [token for market in markets for token in market.tokens]


async def _wait(condition: Callable[[], object]) -> bool:
    deadline = time.monotonic() + ANSWER_SECS
    while not condition() and time.monotonic() < deadline:  # noqa: ASYNC110
        await asyncio.sleep(0.05)
    return bool(condition())


async def _assumptions(exchange: Exchange, markets: list[Market], one: Tap, two: Tap, secs: float) -> list[Verdict]:
    codec, tokens = exchange.codec(), _tokens(markets)
    for tap in (one, two):
        await tap.socket.send(codec.subscribe(tokens, first=True))
    await _wait(lambda: one.opened() >= set(tokens) and two.opened() >= set(tokens))
    end = time.monotonic() + secs
    while (left := end - time.monotonic()) > 0:
        for tap in (one, two):
            await tap.socket.send(codec.ping)
        await asyncio.sleep(min(left, exchange.limits.ping_secs))
    answered, opened = await _wait(lambda: one.of(PONG)), len(one.opened() & set(tokens))
    missing = "Markets without one are retried, then reported as bookless."
    return [
        check_clock(one.least_delay_ms),
        judge("ping", answered, "answered" if answered else "not answered", "Sockets will be taken for dead."),
        judge(
            "opening books",
            opened == len(tokens),
            f"{opened} of {len(tokens)} came",
            _CHANGED.format(missing),
            "warn" if opened else "fail",
        ),
        check_hashes(exchange, markets, one.of(OPENING)),
        check_agreement(one.of(DELTA), two.of(DELTA)),
        await _unsubscribe(exchange, tokens, one),
    ]


async def _unsubscribe(exchange: Exchange, tokens: list[str], tap: Tap) -> Verdict:
    codec, held = exchange.codec(), tap.opened()
    if not held:
        return Verdict("unsubscribe", "skip", "no opening book came")
    await tap.socket.send(codec.unsubscribe(tokens))
    # The answer to a ping comes after all that was sent before the command.
    asked = len(tap.events)
    await tap.socket.send(codec.ping)
    await _wait(lambda: tap.of(PONG, asked))
    await asyncio.sleep(SETTLE_SECS)
    quiet_from = len(tap.events)
    await asyncio.sleep(SETTLE_SECS)
    late = len(tap.of(DELTA, quiet_from))
    await tap.socket.send(codec.subscribe(tokens, first=False))
    await _wait(lambda: tap.opened(quiet_from) >= held)
    fresh = len(tap.opened(quiet_from))
    detail = f"{late} changes came after it; subscribing again gave {fresh} of {len(held)} fresh books"
    fix = _CHANGED.format("Repairs will need new sockets, and so take longer.")
    return judge("unsubscribe", not late and fresh >= len(held), detail, fix, "warn")


def check_clock(least_delay_ms: int | None) -> Verdict:
    if least_delay_ms is None:
        return Verdict("clock", "skip", "no book changed while we listened; try a larger --secs")
    detail = f"{least_delay_ms} ms from the venue's timestamp to our clock, at the least"
    fix = "Turn on time synchronisation (NTP). Books stay right, but venue lag and series windows go by this clock."
    return judge("clock", -MAX_OFFSET_MS / 10 <= least_delay_ms <= MAX_OFFSET_MS, detail, fix, "warn")


def check_hashes(exchange: Exchange, markets: list[Market], openings: list[Event]) -> Verdict:
    records = {market.market: market for market in markets}
    results = [_verifies(exchange, records[event.market], event) for event in openings if event.market in records]
    if not results:
        return Verdict("hash", "skip", "no opening book came")
    fix = _CHANGED.format("Such books stay live with verified_ms null, and a lost change goes unnoticed for longer.")
    return judge("hash", all(results), f"{sum(results)} of {len(results)} opening books match", fix, "warn")


def _verifies(exchange: Exchange, market: Market, opening: Event) -> bool:
    try:
        event = exchange.codec().book_event(opening.raw)
        sides = ([(exact_price(x.price), exact_size(x.size)) for x in side] for side in (event.bids, event.asks))
        book = Book(*sides)
    except (BadEvent, BadNumber):
        return False
    checker = exchange.book_hash(market)
    checker.learn(event.tick_size, event.last_trade_price)
    return checker.matches(event.token, book, event.ms, event.hash or "", effort=2)


def check_agreement(one: list[Event], two: list[Event]) -> Verdict:
    """Compares each market over the time that both sockets cover. Repeats are a known quirk, and count once."""
    sockets: Counter[int] = Counter()
    for market in {event.market for event in one} & {event.market for event in two}:
        both = [[event for event in events if event.market == market] for events in (one, two)]
        start, end = max(events[0].ms for events in both), min(events[-1].ms for events in both)
        for events in both:
            sockets.update({event.identity for event in events if start < event.ms < end})
    if not sockets:
        return Verdict("two sockets", "skip", "too few changes to compare; try a larger --secs")
    shared = sum(count == 2 for count in sockets.values())
    fix = _CHANGED.format(
        "Set connection_pool.connections_per_shard to 2 or more, so that each fills the other's holes."
    )
    return judge("two sockets", shared == len(sockets), f"{shared} of {len(sockets)} changes came on both", fix, "warn")
