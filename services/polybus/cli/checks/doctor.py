"""`doctor`: whether NATS, Redis and the venue can be reached, and the venue behaves as we assume."""

import asyncio
import contextlib
import os
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Annotated, NamedTuple

import aiohttp
import typer
from redis import AuthenticationError, RedisError
from websockets import ClientConnection, WebSocketException, connect

from polybus.cli.checks.capture import LISTEN_LONGER, Capture, check_writable, save
from polybus.cli.checks.content import ContentChecks
from polybus.cli.checks.numbering import NumberingChecks
from polybus.cli.checks.prices import examine_prices
from polybus.cli.checks.results import CheckResult, expect, report
from polybus.cli.checks.trading import examine_trading
from polybus.cli.connection import load_running, open_client
from polybus.cli.terminal import AsJson, CommandError, ConfigFile
from polybus.cli.up.layout import find_program
from polybus.client import RequestError, Unavailable
from polybus.exchange.catalogue import CatalogueError
from polybus.exchange.protocol import Exchange, load_exchange
from polybus.exchange.stream import DELTA, PONG, Event
from polybus.registry import connect_redis
from polybus.runtime.config import ConfigError, Loaded, Settings
from polybus.runtime.service.http_client import USER_AGENT, http_session
from polybus.wire.health import HEALTHY
from polybus.wire.market import Market

REPLY_SECS = 4.0
MARKETS = 10
ANSWER_SECS = 5.0
QUIET_SECS = 0.5
REST_AFTER_SECS = 2.0
ENOUGH_EVENTS = 50_000
"""On one socket. Listening ends there, and reading at twice as many."""
MAX_OFFSET_MS = 1000

_REST_ERRORS = (aiohttp.ClientError, OSError, ValueError)
_NETWORK = "Check the network, HTTPS_PROXY and exchange_config.connections.{}. `polybus up --demo` needs no venue."
_CHANGED = "The venue may have changed. {}"


def doctor(
    config: ConfigFile = None,
    as_json: AsJson = False,
    secs: Annotated[float, typer.Option(min=0.2, max=600, help="How long to listen to the venue.")] = 5,
    save_to: Annotated[
        Path | None, typer.Option("--save", metavar="FILE", help="Keep the raw frames of both sockets.")
    ] = None,
    trading: Annotated[bool, typer.Option("--trading", help="Check what real orders need instead.")] = False,
) -> None:
    report(asyncio.run(examine_trading(config) if trading else examine(config, secs, save_to)), as_json)


async def examine(config: Path | None, secs: float, save_to: Path | None) -> list[CheckResult]:
    if save_to:
        check_writable(save_to)
    try:
        loaded = load_running(config)
    except ConfigError as error:
        fix = "Correct that key; docs/reference/configuration.md lists them all."
        return [CheckResult("configuration", "fail", line, fix) for line in str(error).splitlines()]
    nats, redis, venue = await asyncio.gather(
        _nats(loaded), _redis(loaded), examine_venue(loaded.settings, secs, save_to)
    )
    source = os.fspath(loaded.file) if loaded.file else "no file"
    return [CheckResult("configuration", "ok", f"profile {loaded.settings.profile}, {source}"), redis, *nats, *venue]


async def _nats(loaded: Loaded) -> list[CheckResult]:
    try:
        client = await open_client(loaded.settings, REPLY_SECS)
    except (Unavailable, CommandError) as error:
        if "nats_url" not in loaded.origins:
            return [_left_to_up("NATS", "nats-server", "nats_url")]
        refused = "authoriz" in str(error).lower()
        fix = "Check nats.user and nats.password." if refused else "Start the server, or correct nats_url and [nats]."
        return [CheckResult("NATS", "fail", str(error), fix)]
    connected = CheckResult("NATS", "ok", ", ".join(loaded.settings.nats_url))
    try:
        health = (await client.status()).health
    except (Unavailable, RequestError, PermissionError) as error:
        return [connected, CheckResult("cluster", "warn", str(error), "`polybus up` starts one.")]
    finally:
        await client.close()
    detail = "; ".join([f"{health.coverage.live} of {health.coverage.subscribed} markets live", *health.reasons])
    return [connected, expect("cluster", health.level == HEALTHY, detail, "`polybus status` says more.", "warn")]


async def _redis(loaded: Loaded) -> CheckResult:
    url = loaded.settings.redis_url.partition("?")[0]
    try:
        async with connect_redis(loaded.settings) as redis, asyncio.timeout(REPLY_SECS):
            info = await redis.info()
    except (RedisError, TimeoutError, ValueError) as error:
        if "redis_url" not in loaded.origins:
            return _left_to_up("Redis", "redis-server", "redis_url")
        refused = isinstance(error, AuthenticationError)
        fix = "Put the password in redis_url: redis://:password@host" if refused else "Start it, or correct redis_url."
        return CheckResult("Redis", "fail", f"{url}: {str(error) or 'no answer'}", fix)
    evicts = bool(info.get("maxmemory")) and str(info.get("maxmemory_policy")).startswith("allkeys")
    fix = "It evicts keys when it is full, which can lose the ledger: set maxmemory-policy to noeviction."
    return expect("Redis", not evicts, f"{url}, version {info.get('redis_version')}", fix, "warn")


def _left_to_up(check: str, program: str, key: str) -> CheckResult:
    try:
        return CheckResult(check, "ok", f"not running; `polybus up` will start {find_program(program, key)}")
    except CommandError as error:
        return CheckResult(check, "fail", "not running", str(error))


class _Socket(NamedTuple):
    connection: ClientConnection
    capture: Capture


async def examine_venue(settings: Settings, secs: float, save_to: Path | None = None) -> list[CheckResult]:
    exchange = load_exchange(settings.exchange)
    captures = Capture(exchange.codec()), Capture(exchange.codec())
    try:
        async with http_session() as http:
            results = await _examine(exchange, settings, http, captures, secs)
    finally:  # also after Ctrl-C
        saved = [_save(save_to, captures)] if save_to else []
    return results + saved


async def _examine(
    exchange: Exchange, settings: Settings, http: aiohttp.ClientSession, captures: tuple[Capture, Capture], secs: float
) -> list[CheckResult]:
    catalogue, markets = await _catalogue(exchange, settings, http)
    tokens = [token for market in markets for token in market.tokens]
    results = [catalogue, *([await _rest(exchange, settings, http, tokens)] if tokens else [])]
    if markets:
        results += await examine_prices(exchange, settings, simulated=markets[0].source == "sim")
    url = settings.exchange_config.connections.ws_url
    rest: dict[str, bytes] = {}
    received, delivery = captures, []
    try:
        async with _open(exchange, url, captures[0]) as one, _open(exchange, url, captures[1]) as two:
            if tokens:
                rest = await _listen(exchange, tokens, (one, two), secs, lambda: exchange.books(settings, http, tokens))
                received = captures[0].so_far(), captures[1].so_far()
                delivery = [*_delivery(tokens, *received), await _unsubscribe(exchange, tokens, one)]
        results.append(CheckResult("socket", "ok", url))
    except (OSError, WebSocketException, ImportError, ValueError) as error:
        results.append(CheckResult("socket", "fail", f"{url}: {str(error) or 'no answer'}", _NETWORK.format("ws_url")))
    if not (delivery or captures[0].events):
        return [*results, CheckResult("clock", "skip", "it is measured against the venue's stream")]
    # A socket that closed midway still shows the rules.
    stream_results = NumberingChecks(*received).results() + ContentChecks(exchange.codec(), received, rest).results()
    return [*results, check_clock(captures[0].least_delay_ms), *delivery, *stream_results]


def _save(path: Path, captures: tuple[Capture, Capture]) -> CheckResult:
    if not any(capture.frames for capture in captures):
        return CheckResult("saved frames", "skip", "no frame came")
    try:
        return CheckResult("saved frames", "ok", f"{save(path, captures)} in {path}")
    except OSError as error:
        return CheckResult(
            "saved frames", "fail", f"cannot write {path}: {error.strerror}", "Give --save another path."
        )


async def _catalogue(
    exchange: Exchange, settings: Settings, http: aiohttp.ClientSession
) -> tuple[CheckResult, list[Market]]:
    url, fix = settings.exchange_config.connections.gamma_url, _NETWORK.format("gamma_url")
    try:
        async with asyncio.timeout(3 * ANSWER_SECS):
            page = await anext(exchange.catalogue(settings, http).scan(most_traded=True), None) or []
    except (CatalogueError, TimeoutError) as error:
        return CheckResult("Gamma", "fail", str(error) or f"{url}: no answer", fix), []
    markets = [listing.record for listing in page if not listing.ended and not listing.obstacle]
    simulated = ", SIMULATED" if any(market.source == "sim" for market in markets) else ""
    detail = f"{url}: {len(markets)} open markets on the first page{simulated}"
    return expect("Gamma", bool(markets), detail, fix), markets[:MARKETS]


async def _rest(exchange: Exchange, settings: Settings, http: aiohttp.ClientSession, tokens: list[str]) -> CheckResult:
    url = settings.exchange_config.connections.api_url
    fix = "Without it, books are not audited, and a silent market is not found. " + _NETWORK.format("api_url")
    try:
        books = await exchange.books(settings, http, tokens)
    except _REST_ERRORS as error:
        return CheckResult("REST books", "fail", f"{url}: {str(error) or 'no answer'}", fix)
    return expect("REST books", bool(books), f"{url}: {len(books)} of {len(tokens)} books", fix)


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


def _delivery(tokens: list[str], one: Capture, two: Capture) -> list[CheckResult]:
    answered, opened = bool(one.of(PONG)), len(one.openings().keys() & set(tokens))
    missing = _CHANGED.format("Markets without one are retried, then reported as bookless.")
    return [
        expect("ping", answered, "answered" if answered else "not answered", "Sockets will be taken for dead."),
        expect(
            "opening books",
            opened == len(tokens),
            f"{opened} of {len(tokens)} came",
            missing,
            "warn" if opened else "fail",
        ),
        check_agreement(one.of(DELTA), two.of(DELTA)),
    ]


async def _unsubscribe(exchange: Exchange, tokens: list[str], socket: _Socket) -> CheckResult:
    codec, capture = exchange.codec(), socket.capture
    held = set(capture.openings())
    if not held:
        return CheckResult("unsubscribe", "skip", "no opening book came")
    await socket.connection.send(codec.unsubscribe(tokens))
    await _flush(exchange, socket)
    await asyncio.sleep(QUIET_SECS)
    quiet_from = len(capture.events)
    await asyncio.sleep(QUIET_SECS)
    late = len(capture.of(DELTA, since=quiet_from))
    await socket.connection.send(codec.subscribe(tokens, first=False))
    await _wait(lambda: capture.openings(quiet_from).keys() >= held)
    fresh = len(capture.openings(quiet_from))
    detail = f"{late} changes came after it; subscribing again gave {fresh} of {len(held)} fresh books"
    fix = _CHANGED.format("Repairs will need new sockets, and so take longer.")
    return expect("unsubscribe", not late and fresh >= len(held), detail, fix, "warn")


def check_clock(least_delay_ms: int | None) -> CheckResult:
    if least_delay_ms is None:
        return CheckResult("clock", "skip", f"no book changed while we listened; {LISTEN_LONGER}")
    detail = f"{least_delay_ms} ms from the venue's timestamp to our clock, at the least"
    fix = "Turn on time synchronisation (NTP). Books stay right, but venue lag and series windows go by this clock."
    return expect("clock", -MAX_OFFSET_MS / 10 <= least_delay_ms <= MAX_OFFSET_MS, detail, fix, "warn")


def check_agreement(one: list[Event], two: list[Event]) -> CheckResult:
    """Compares each market over the time that both sockets cover. Repeats are a known quirk, and count once."""
    sockets: Counter[int] = Counter()
    for market in {event.market for event in one} & {event.market for event in two}:
        both = [[event for event in events if event.market == market] for events in (one, two)]
        start, end = max(events[0].ms for events in both), min(events[-1].ms for events in both)
        for events in both:
            sockets.update({event.identity for event in events if start < event.ms < end})
    if not sockets:
        return CheckResult("two sockets", "skip", f"too few changes to compare; {LISTEN_LONGER}")
    shared = sum(count == 2 for count in sockets.values())
    fix = _CHANGED.format(
        "Keep connection_pool.connections_per_shard at 2 or more, so that each fills the other's holes."
    )
    return expect(
        "two sockets", shared == len(sockets), f"{shared} of {len(sockets)} changes came on both", fix, "warn"
    )
