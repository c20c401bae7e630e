"""Subscribes to everything that the pages show, once for all of them."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from msgspec.json import encode

from polybus.client import requests
from polybus.client.book_subscriptions import BookSubscriptions
from polybus.client.retries import RetryQueue
from polybus.client.timeline import ClientClock
from polybus.client.tracker import Tracker
from polybus.gateway.api import spelled_json
from polybus.gateway.prices import ReferencePrices
from polybus.gateway.views import FrameRequest, MarketTable, Opportunities, Panel, depth_view
from polybus.runtime.bus.connection import Bus, Subscription
from polybus.wire import replay, subjects
from polybus.wire.accounts import GET_ACCOUNTS, Accounts, AccountsRequest, Block, account_subject
from polybus.wire.arb import Opportunity
from polybus.wire.books import Top, TradeMessage
from polybus.wire.catalogue import MarketReply, MarketRequest, SearchRequest
from polybus.wire.errors import NOT_READY, Failure
from polybus.wire.health import ClusterStatus, Health
from polybus.wire.market import Lifecycle, Market
from polybus.wire.orders import GET_LEDGER, LEDGER_WITHOUT_ROWS, LedgerReport, LedgerRequest
from polybus.wire.prices import PriceGap, PriceMessage, PriceUpdate
from polybus.wire.replay import ReplayClock, ReplayEnd

CATALOGUE_SECS = 30.0


class Tops:
    """The top of every book that the cluster carries."""

    def __init__(self, bus: Bus, heartbeat_secs: float) -> None:
        self.tracker = Tracker(bus, ClientClock(), heartbeat_secs, tops=True, pinned=lambda market: False)
        self.volumes: dict[str, float] = {}
        self._bus = bus

    async def run(self) -> None:
        with contextlib.ExitStack() as stack:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self.tracker.run())
                # The list comes first, or each market's first top would cost a request for its record.
                await self._read_catalogue()
                receive = requests.typed_handler(Top, self.tracker.receive_top)
                subscription = self._bus.subscribe(subjects.top(), receive, self.tracker.on_loss)
                stack.callback(self._bus.unsubscribe, subscription)
                while True:
                    await asyncio.sleep(CATALOGUE_SECS if self.volumes else ASK_SECS)
                    await self._read_catalogue()

    async def _read_catalogue(self) -> None:
        volumes = {}
        with contextlib.suppress(*requests.FAILURES):
            async for row in requests.search(self._bus, SearchRequest(state="subscribed"), ASK_SECS):
                self.tracker.join(row.record.market, row.record)
                volumes[row.record.market] = row.volume_24h
            self.volumes = volumes


SILENCE_SECS = 3.0
"""Health comes once a second."""
POLL_SECS = 1.0
LEAST_POLL_SECS = 0.25
"""Accounts are asked for this soon after one has changed."""
ASK_SECS = 2.0

T = TypeVar("T")

_PANELS: dict[Panel, tuple[str, object, type]] = {
    "status": (subjects.GET_STATUS, None, ClusterStatus),
    "ledger": (GET_LEDGER, LedgerRequest(orders=40), LedgerReport),
    "accounts": (GET_ACCOUNTS, AccountsRequest(), Accounts),
}


class Subscriber:
    """It is built from the client library's parts, because a whole `Client` would take a bot's place in pacing a
    lossless replay, and would stop when the replay does. It subscribes to nothing outside `run`."""

    def __init__(self, bus: Bus, heartbeat_secs: float, nats_url: str | None) -> None:
        self.table = MarketTable()
        self.depths = BookSubscriptions(bus, heartbeat_secs)
        self._records: dict[str, Market] = {}  # of markets on view that the cluster does not carry
        self._look_ups = RetryQueue(self._look_up)
        self._bus, self._heartbeat_secs, self._nats_url = bus, heartbeat_secs, nats_url
        self._tops = Tops(bus, heartbeat_secs)
        self._new_feed = asyncio.Event()
        self._opportunities, self._prices = Opportunities(), ReferencePrices()
        self._account_changed = False
        self._halts: list[Block] = []
        self._has_pages = asyncio.Event()
        self._listeners: list[Subscription] = []
        self._health: Health | None = None
        self._replay: ReplayClock | ReplayEnd | None = None
        self._health_at = float("-inf")
        self._wanted = {panel: asyncio.Event() for panel in _PANELS}
        self._answers: dict[Panel, bytes] = {}
        self._shared: dict[str, bytes] = {}
        self._of_market: dict[str, dict[str, bytes]] = {}

    async def run(self) -> None:
        self._listen(subjects.HEALTH, Health, self._on_health)
        self._listen(replay.CLOCK, ReplayClock, self._on_replay)
        self._listen(replay.END, ReplayEnd, self._on_replay)
        self._listen(subjects.arb(), Opportunity, self._on_opportunity, self._lose_opportunities)
        self._listen(subjects.trade(), TradeMessage, self._on_trade, self._lose_trades)
        self._listen(subjects.lifecycle(), Lifecycle, self._on_lifecycle, lambda _: self._tops.tracker.doubt_records())
        self._listen(subjects.price(), PriceMessage, self._on_price)
        self._listeners.append(self._bus.subscribe(account_subject(), self._on_account))
        try:
            polls = self._poll_halts(), *map(self._poll, _PANELS)
            await asyncio.gather(self._keep_tops(), self.depths.tracker.run(), self._look_ups.run(), *polls)
        finally:
            self._close_depths(keep=())
            for listener in self._listeners:
                self._bus.unsubscribe(listener)

    def prepare(self, want: FrameRequest) -> None:
        """Start on what a page has asked for, so that it is there by the next refresh."""
        self._has_pages.set()
        if want.panel:
            self._wanted[want.panel].set()
        if want.market:
            self.depths.set_markets({*self.depths.markets, want.market})

    def refresh(self, wants: Collection[FrameRequest]) -> None:
        """Read the present state, and stop following whatever no page shows."""
        now, now_ms = time.monotonic(), self._now_ms
        self._close_depths(keep={want.market for want in wants})
        if not wants:
            self._has_pages.clear()
            self._halts = []
        for panel in _PANELS.keys() - {want.panel for want in wants}:
            self._wanted[panel].clear()
            self._answers.pop(panel, None)
        self.table.update(self._tops.tracker.books, self._tops.volumes, now_ms)
        self._opportunities.expire(now)
        connected = self._bus.current
        health = self._health if connected and now - self._health_at <= SILENCE_SECS else None
        sources = self.table.sources | {each.source for each in (health, self._replay) if each}
        parts = {
            "now_ms": now_ms,
            "bus": {"connected": connected, "url": self._nats_url, "sources": sorted(sources)},
            "replay": self._replay,
            "health": health,
            "halts": self._halts,
            "opportunities": self._opportunities.shown(),
        }
        self._shared, self._of_market = {name: encode(part) for name, part in parts.items()}, {}

    def sections(self, want: FrameRequest) -> dict[str, bytes]:
        panels: dict[str, bytes] = dict.fromkeys(_PANELS, b"null")
        if want.panel in self._answers:
            panels[want.panel] = self._answers[want.panel]
        if want.market and want.market not in self._of_market:
            self._of_market[want.market] = self._market_sections(want.market)
        return self._shared | panels | self._of_market.get(want.market or "", {})

    @property
    def _now_ms(self) -> int:
        return self._replay.at_us // 1000 if self._replay else time.time_ns() // 1_000_000

    def _market_sections(self, market: str) -> dict[str, bytes]:
        row = self.table.rows.get(market)
        if (record := (row and row.record) or self._records.get(market)) is None:
            self._look_ups.want(market, time.monotonic())
        since_ms, points, trades = (row.since_ms, list(row.points), list(row.trades)) if row else (None, [], [])
        connected = self._bus.current
        underlying = record and self._prices.view(record, time.monotonic(), self._now_ms, connected=connected)
        return {
            "underlying": encode(underlying),
            "depth": encode(depth_view(market, record, self.depths.tracker)),
            "prices": encode({"market": market, "since_ms": since_ms, "points": points}),
            "trades": encode({"market": market, "since_ms": since_ms, "trades": trades}),
        }

    def _close_depths(self, keep: Collection[str | None]) -> None:
        self.depths.set_markets({market for market in self.depths.markets if market in keep})
        self._records = {market: record for market, record in self._records.items() if market in keep}

    async def _look_up(self, market: str) -> bool:
        with contextlib.suppress(*requests.FAILURES):
            request = MarketRequest(market=market)
            self._records[market] = await requests.ask_once(
                self._bus, subjects.GET_MARKET, request, MarketReply, ASK_SECS
            )
        return market in self._records or market not in self.depths.markets

    def _listen(
        self, subject: str, shape: Any, handle: Callable[[T], None], lose: Callable[[str], None] = lambda _: None
    ) -> None:
        self._listeners.append(self._bus.subscribe(subject, requests.typed_handler(shape, handle, lose), lose))

    async def _keep_tops(self) -> None:
        while True:
            self._new_feed.clear()
            async with asyncio.TaskGroup() as tasks:
                keeping = tasks.create_task(self._tops.run())
                await self._new_feed.wait()
                keeping.cancel()

    def _start_afresh(self) -> None:
        """Another feed now publishes on the bus. It may repeat the same epochs and times, so nothing old can stay."""
        self._tops, self._opportunities = Tops(self._bus, self._heartbeat_secs), Opportunities()
        self._prices = ReferencePrices()
        self.table.rows.clear()
        self._close_depths(keep=())
        self._new_feed.set()

    async def _poll(self, panel: Panel) -> None:
        subject, body, shape = _PANELS[panel]
        while await self._wanted[panel].wait():
            self._account_changed &= panel != "accounts"
            try:
                answer = await requests.ask_once(self._bus, subject, body, shape, ASK_SECS)
            except requests.FAILURES as error:
                answer = Failure(str(error), NOT_READY)
            self._answers[panel] = spelled_json(answer)
            for _ in range(round(POLL_SECS / LEAST_POLL_SECS)):
                await asyncio.sleep(LEAST_POLL_SECS)
                if panel == "accounts" and self._account_changed:
                    break

    async def _poll_halts(self) -> None:
        """A halt outlasts the trader, so the last ones stay while that does not answer."""
        while await self._has_pages.wait():
            with contextlib.suppress(*requests.FAILURES):
                ledger = await requests.ask_once(self._bus, GET_LEDGER, LEDGER_WITHOUT_ROWS, LedgerReport, ASK_SECS)
                self._halts = [block for block in ledger.blocks if block.code == "halted"]
            await asyncio.sleep(POLL_SECS)

    def _on_account(self, subject: str, payload: bytes, reply: str) -> None:
        self._account_changed = True

    def _on_price(self, message: PriceUpdate | PriceGap) -> None:
        if isinstance(message, PriceUpdate):
            self._prices.receive(message, time.monotonic())

    def _on_health(self, health: Health) -> None:
        self._health, self._health_at = health, time.monotonic()
        if self._replay and health.source != replay.SOURCE:
            self._replay = None
            self._start_afresh()

    def _on_replay(self, message: ReplayClock | ReplayEnd) -> None:
        if self._replay is None or self._replay.replay != message.replay:
            self._start_afresh()
        self._replay = message

    def _on_opportunity(self, message: Opportunity) -> None:
        self._opportunities.receive(message, time.monotonic())

    def _lose_opportunities(self, _reason: str) -> None:
        self._opportunities.expire(float("inf"))

    def _on_trade(self, trade: TradeMessage) -> None:
        if row := self.table.rows.get(trade.market):
            row.add_trade(trade, self._now_ms)

    def _lose_trades(self, reason: str) -> None:
        for row in self.table.rows.values():
            row.add_gap(reason)

    def _on_lifecycle(self, news: Lifecycle) -> None:
        if news.type != "gap":
            self._tops.tracker.describe(news.record)
        elif row := self.table.rows.get(news.market):
            row.add_gap(news.reason or "gap")
