"""Watches a cluster for some minutes as a subscriber, and judges what came."""

import asyncio
import contextlib
import os
import sys
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Annotated

import typer

from polybus.cli.checks.results import CheckResult, expect, report
from polybus.cli.connection import load_running, open_client
from polybus.cli.tables import check_counts, checks_in_force
from polybus.cli.terminal import AsJson, CommandError, ConfigFile
from polybus.cli.up.layout import Layout
from polybus.cli.up.run import run_cluster
from polybus.client import Client, Feed, Gap, MarketBook, RequestError, Unavailable
from polybus.runtime.config import Loaded, Settings, load
from polybus.runtime.config.layers import variable
from polybus.wire import subjects
from polybus.wire.books import CLOSED, SUSPECT, Update
from polybus.wire.health import ClusterStatus

START_SECS = 60.0
MAX_VENUE_LAG_MS = 2000
MAX_DELAY_MS = 60_000
ENOUGH = 0.95

_MORE = "`polybus doctor` and the logs say more."


@dataclass
class Seen:
    """What a subscriber noted."""

    delays_ms: Counter[int] = field(default_factory=Counter)
    trades: int = 0
    gaps: int = 0
    """Announced by the cluster."""
    losses: int = 0
    """On the way to this subscriber."""
    latest: ClusterStatus | None = None
    parse_errors: dict[tuple[str | None, int, int], int] = field(default_factory=dict)
    members: set[str] = field(default_factory=set)

    def note(self, status: ClusterStatus) -> None:
        self.latest = status
        self.members |= {member.member for member in status.members}
        for shard in status.shards:
            self.parse_errors |= {(shard.owner, shard.shard, leg.leg): leg.parse_errors for leg in shard.legs}

    def delay_ms(self, share: float) -> int:
        left = share * self.delays_ms.total()
        for delay in sorted(self.delays_ms):
            if (left := left - self.delays_ms[delay]) <= 0:
                return delay
        return 0


def smoke(
    config: ConfigFile = None,
    as_json: AsJson = False,
    secs: Annotated[float, typer.Option(min=1, max=86400, help="How long to watch.")] = 300,
) -> None:
    running, results = load_running(config), list[CheckResult]()

    async def watch(settings: Settings, layout: Layout) -> None:
        _notify(f"Started a cluster, with logs in {layout.folder / 'logs'}. Watching it for {secs:g} s.")
        results.extend(await observe(settings, secs))

    if asyncio.run(_is_running(running)):
        _notify(f"Watching the running cluster for {secs:g} s.")
        results.extend(asyncio.run(observe(running.settings, secs)))
    else:
        # A folder of its own keeps the check away from the ledger and the follows of `polybus up`.
        apart = {**os.environ, variable("data_dir"): str(load(config).settings.data_dir / "smoke")}
        asyncio.run(
            run_cluster(config, apart, demo=False, workers=None, consumers=(), foreground=watch, notify=_notify)
        )
    if not results:
        raise CommandError("the check was interrupted")
    report(results, as_json)


def _notify(text: str) -> None:
    print(text, file=sys.stderr)


async def _is_running(loaded: Loaded) -> bool:
    with contextlib.suppress(Unavailable, RequestError):
        async with open_client(loaded.settings, 3 if "nats_url" in loaded.origins else 0) as client:
            return bool(await client.status())
    return False


async def observe(settings: Settings, secs: float) -> list[CheckResult]:
    try:
        client = await open_client(settings)
    except Unavailable as error:
        return [CheckResult("start", "fail", str(error), _MORE)]
    async with client:
        if problem := await _wait_until_live(client):
            return [CheckResult("start", "fail", problem, _MORE)]
        seen, feed = Seen(), await client.subscribe()
        feed.held()
        for work in (_time_updates(client, seen), _count_trades(feed, seen)):
            feed.spawn(work)
        end = time.monotonic() + secs
        while time.monotonic() < end:
            with contextlib.suppress(Unavailable, RequestError):
                seen.note(await client.status())
            await asyncio.sleep(min(1, secs / 4))
        return evaluate_run(seen, list(feed.held().values()), settings.governor.latency.max_p99_ms)


async def _wait_until_live(client: Client) -> str | None:
    """Returns what is wrong if no book is live in time, and sooner if the venue stays out of reach."""
    problem, deadline, unreachable = "the governor does not answer", time.monotonic() + START_SECS, 0
    while time.monotonic() < deadline and unreachable < 10:
        with contextlib.suppress(Unavailable, RequestError):
            health = (await client.status()).health
            if health.coverage.live and health.coverage.live >= ENOUGH * health.coverage.subscribed:
                return None
            problem = "; ".join([f"{health.coverage.live} of {health.coverage.subscribed} live", *health.reasons])
            unreachable = unreachable + 1 if "cannot reach" in problem else 0
        await asyncio.sleep(0.5)
    return problem


async def _time_updates(client: Client, seen: Seen) -> None:
    async for update in client.listen(subjects.book(), Update):
        if isinstance(update, Gap):
            seen.losses += 1
        else:
            seen.delays_ms[max(0, min(-((update.recv_us - client.now_us) // 1000), MAX_DELAY_MS))] += 1


async def _count_trades(feed: Feed, seen: Seen) -> None:
    async for trade in feed.trades():
        if isinstance(trade, Gap):
            seen.gaps += 1
        else:
            seen.trades += 1


def evaluate_run(seen: Seen, held: list[MarketBook], max_p99_ms: float) -> list[CheckResult]:
    if (last := seen.latest) is None:
        return [CheckResult("start", "fail", "the governor stopped answering", _MORE)]
    books = [book for book in held if book.status != CLOSED]
    updates, p99, lag = seen.delays_ms.total(), seen.delay_ms(0.99), last.health.venue_lag_ms
    live, expected = sum(book.live for book in books), max(last.health.coverage.subscribed, 1)
    checks = last.health.checks
    compared = sum(book.verified_ms is not None and book.status != SUSPECT for book in books)
    verified = max(0, compared - checks.unverifiable)
    errors = {
        "unreadable frames": sum(seen.parse_errors.values()),
        "breaks in sequence": seen.losses + sum(book.replica.gaps for book in held),
        "services that ended": len(seen.members - {member.member for member in last.members}),
    }
    simulated = "" if last.health.source == "venue" else f", source {last.health.source.upper()}"
    return [
        expect("messages", updates > 0, f"{updates} updates and {seen.trades} trades{simulated}", _MORE),
        expect("books", live >= ENOUGH * expected, f"{live} of {expected} live at the end", _MORE),
        expect("errors", not any(errors.values()), ", ".join(f"{n} {what}" for what, n in errors.items()), _MORE),
        expect("gaps", not seen.gaps, f"{seen.gaps} announced", _MORE, "warn"),
        expect(
            "latency",
            updates > 0 and p99 <= max_p99_ms,
            f"socket to subscriber: p50 within {seen.delay_ms(0.5)} ms, p99 within {p99} ms (limit {max_p99_ms:g})",
            "Use fewer markets, or more workers and cores.",
        ),
        expect(
            "venue lag",
            lag is not None and abs(lag) <= MAX_VENUE_LAG_MS,
            "not known" if lag is None else f"{lag:.0f} ms, including any clock offset",
            "`polybus doctor` checks the clock.",
            "warn",
        ),
        expect(
            "verification",
            checks.verifying and verified >= ENOUGH * max(len(books), 1),
            f"{verified} of {len(books)} books verify; {checks_in_force(checks)}; {check_counts(checks)}",
            _MORE,
        ),
    ]
