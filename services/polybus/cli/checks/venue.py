"""The checks of `doctor` that concern the venue: whether it can be reached, and behaves as we assume."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import NamedTuple

import aiohttp
from websockets import ClientConnection, WebSocketException, connect

from polybus.cli.checks.capture import LISTEN_LONGER, Capture, save
from polybus.cli.checks.content import ContentSurvey
from polybus.cli.checks.numbering import NumberingSurvey
from polybus.cli.checks.verdict import Verdict, judge
from polybus.exchange.catalogue import CatalogueError
from polybus.exchange.protocol import Exchange, load_exchange
from polybus.exchange.stream import DELTA, PONG, Event
from polybus.runtime.config import Settings
from polybus.runtime.service.http_client import USER_AGENT, http_session
from polybus.wire.market import Market

MARKETS = 10
ANSWER_SECS = 5.0
SETTLE_SECS = 0.5
REST_AFTER_SECS = 2.0
ENOUGH_EVENTS = 50_000
"""On one socket. Listening ends there, and reading at twice as many."""
MAX_OFFSET_MS = 1000

_REST_ERRORS = (aiohttp.ClientError, OSError, ValueError)
_NETWORK = "Check the network, HTTPS_PROXY and exchange_config.connections.{}. `polybus up --demo` needs no venue."
_CHANGED = "The venue may have changed. {}"


class _Socket(NamedTuple):
    connection: ClientConnection
    capture: Capture


async def examine_venue(settings: Settings, secs: float, save_to: Path | None = None) -> list[Verdict]:
    exchange = load_exchange(settings.exchange)
    captures = Capture(exchange.codec()), Capture(exchange.codec())
    try:
        async with http_session() as http:
            verdicts = await _examine(exchange, settings, http, captures, secs)
    finally:  # also after Ctrl-C
        saved = [_save(save_to, captures)] if save_to else []
    return verdicts + saved


async def _examine(
    exchange: Exchange, settings: Settings, http: aiohttp.ClientSession, captures: tuple[Capture, Capture], secs: float
) -> list[Verdict]:
    catalogue, markets = await _catalogue(exchange, settings, http)
    tokens = [token for market in markets for token in market.tokens]
    verdicts = [catalogue, *([await _rest(exchange, settings, http, tokens)] if tokens else [])]
    url = settings.exchange_config.connections.ws_url
    rest: dict[str, bytes] = {}
    heard, delivery = captures, []
    try:
        async with _open(exchange, url, captures[0]) as one, _open(exchange, url, captures[1]) as two:
            if tokens:
                rest = await _listen(exchange, tokens, (one, two), secs, lambda: exchange.books(settings, http, tokens))
                heard = captures[0].so_far(), captures[1].so_far()
                delivery = [*_delivery(tokens, *heard), await _unsubscribe(exchange, tokens, one)]
        verdicts.append(Verdict("socket", "ok", url))
    except (OSError, WebSocketException, ImportError, ValueError) as error:
        verdicts.append(Verdict("socket", "fail", f"{url}: {str(error) or 'no answer'}", _NETWORK.format("ws_url")))
    if not (delivery or captures[0].events):
        return [*verdicts, Verdict("clock", "skip", "it is measured against the venue's stream")]
    # A socket that closed midway still shows the rules.
    surveys = NumberingSurvey(*heard).verdicts() + ContentSurvey(exchange.codec(), heard, rest).verdicts()
    return [*verdicts, check_clock(captures[0].least_delay_ms), *delivery, *surveys]


def _save(path: Path, captures: tuple[Capture, Capture]) -> Verdict:
    if not any(capture.frames for capture in captures):
        return Verdict("saved frames", "skip", "no frame came")
    try:
        return Verdict("saved frames", "ok", f"{save(path, captures)} in {path}")
    except OSError as error:
        return Verdict("saved frames", "fail", f"cannot write {path}: {error.strerror}", "Give --save another path.")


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


async def _rest(exchange: Exchange, settings: Settings, http: aiohttp.ClientSession, tokens: list[str]) -> Verdict:
    url = settings.exchange_config.connections.api_url
    fix = "Without it, books are not audited, and a silent market is not found. " + _NETWORK.format("api_url")
    try:
        books = await exchange.books(settings, http, tokens)
    except _REST_ERRORS as error:
        return Verdict("REST books", "fail", f"{url}: {str(error) or 'no answer'}", fix)
    return judge("REST books", bool(books), f"{url}: {len(books)} of {len(tokens)} books", fix)


@contextlib.asynccontextmanager
async def _open(exchange: Exchange, url: str, capture: Capture) -> AsyncIterator[_Socket]:
    async def read() -> None:
        with contextlib.suppress(WebSocketException):
            while len(capture.events) < 2 * ENOUGH_EVENTS:
                capture.add(await connection.recv(False), time.time_ns() // 1000)

    async with connect(
        url,
        compression=None,
        ping_interval=None,
        open_timeout=ANSWER_SECS,
        close_timeout=0.2,
        max_size=exchange.limits.max_frame_bytes,
        user_agent_header=USER_AGENT,
    ) as connection:
        reading = asyncio.create_task(read())
        try:
            yield _Socket(connection, capture)
        finally:
            reading.cancel()


async def _wait(condition: Callable[[], object], secs: float | None = None) -> None:
    deadline = time.monotonic() + (ANSWER_SECS if secs is None else secs)
    while not condition() and time.monotonic() < deadline:  # noqa: ASYNC110
        await asyncio.sleep(0.05)


async def _flush(exchange: Exchange, socket: _Socket) -> None:
    """Wait for all that the venue has sent so far: the answer to a ping comes after it."""
    asked = len(socket.capture.events)
    await socket.connection.send(exchange.codec().ping)
    await _wait(lambda: socket.capture.of(PONG, since=asked))


async def _listen(
    exchange: Exchange,
    tokens: list[str],
    sockets: tuple[_Socket, _Socket],
    secs: float,
    fetch_books: Callable[[], Awaitable[dict[str, bytes]]],
) -> dict[str, bytes]:
    """Subscribe and listen. Returns REST's books, fetched early so that the stream has time to reach them."""

    def has_enough() -> bool:
        return len(sockets[0].capture.events) >= ENOUGH_EVENTS

    for socket in sockets:
        await socket.connection.send(exchange.codec().subscribe(tokens, first=True))
    await _wait(lambda: all(socket.capture.openings().keys() >= set(tokens) for socket in sockets))
    end = time.monotonic() + secs
    await asyncio.sleep(min(secs / 2, REST_AFTER_SECS))
    try:
        rest = await fetch_books()
    except _REST_ERRORS:
        rest = {}
    while True:
        await _wait(has_enough, min(end - time.monotonic(), exchange.limits.ping_secs))
        for socket in sockets:
            await _flush(exchange, socket)
        if has_enough() or time.monotonic() >= end:
            return rest


def _delivery(tokens: list[str], one: Capture, two: Capture) -> list[Verdict]:
    answered, opened = bool(one.of(PONG)), len(one.openings().keys() & set(tokens))
    missing = _CHANGED.format("Markets without one are retried, then reported as bookless.")
    return [
        judge("ping", answered, "answered" if answered else "not answered", "Sockets will be taken for dead."),
        judge(
            "opening books",
            opened == len(tokens),
            f"{opened} of {len(tokens)} came",
            missing,
            "warn" if opened else "fail",
        ),
        check_agreement(one.of(DELTA), two.of(DELTA)),
    ]


async def _unsubscribe(exchange: Exchange, tokens: list[str], socket: _Socket) -> Verdict:
    codec, capture = exchange.codec(), socket.capture
    held = set(capture.openings())
    if not held:
        return Verdict("unsubscribe", "skip", "no opening book came")
    await socket.connection.send(codec.unsubscribe(tokens))
    await _flush(exchange, socket)
    await asyncio.sleep(SETTLE_SECS)
    quiet_from = len(capture.events)
    await asyncio.sleep(SETTLE_SECS)
    late = len(capture.of(DELTA, since=quiet_from))
    await socket.connection.send(codec.subscribe(tokens, first=False))
    await _wait(lambda: capture.openings(quiet_from).keys() >= held)
    fresh = len(capture.openings(quiet_from))
    detail = f"{late} changes came after it; subscribing again gave {fresh} of {len(held)} fresh books"
    fix = _CHANGED.format("Repairs will need new sockets, and so take longer.")
    return judge("unsubscribe", not late and fresh >= len(held), detail, fix, "warn")


def check_clock(least_delay_ms: int | None) -> Verdict:
    if least_delay_ms is None:
        return Verdict("clock", "skip", f"no book changed while we listened; {LISTEN_LONGER}")
    detail = f"{least_delay_ms} ms from the venue's timestamp to our clock, at the least"
    fix = "Turn on time synchronisation (NTP). Books stay right, but venue lag and series windows go by this clock."
    return judge("clock", -MAX_OFFSET_MS / 10 <= least_delay_ms <= MAX_OFFSET_MS, detail, fix, "warn")


def check_agreement(one: list[Event], two: list[Event]) -> Verdict:
    """Compares each market over the time that both sockets cover. Repeats are a known quirk, and count once."""
    sockets: Counter[int] = Counter()
    for market in {event.market for event in one} & {event.market for event in two}:
        both = [[event for event in events if event.market == market] for events in (one, two)]
        start, end = max(events[0].ms for events in both), min(events[-1].ms for events in both)
        for events in both:
            sockets.update({event.identity for event in events if start < event.ms < end})
    if not sockets:
        return Verdict("two sockets", "skip", f"too few changes to compare; {LISTEN_LONGER}")
    shared = sum(count == 2 for count in sockets.values())
    fix = _CHANGED.format(
        "Keep connection_pool.connections_per_shard at 2 or more, so that each fills the other's holes."
    )
    return judge("two sockets", shared == len(sockets), f"{shared} of {len(sockets)} changes came on both", fix, "warn")
