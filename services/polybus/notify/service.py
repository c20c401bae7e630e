"""The notify service. Several may run: the leader sends, and the others stand by."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

from redis.asyncio import Redis

from polybus.client import requests
from polybus.history.profit import DAY_US
from polybus.history.remote import read_profit
from polybus.notify import problems
from polybus.notify.outbox import Message, Outbox
from polybus.notify.problems import Problem
from polybus.notify.receivers import Receiver, make_receivers
from polybus.notify.store import State, StateStore
from polybus.notify.text import event_line, summary_lines
from polybus.notify.tracker import ProblemTracker
from polybus.registry import connect_redis
from polybus.runtime.cluster.membership import TICK_SECS, Membership
from polybus.runtime.log import Log
from polybus.runtime.messages.reports import Report
from polybus.runtime.service.runner import Service
from polybus.wire import subjects
from polybus.wire.accounts import GET_ACCOUNTS, Accounts, AccountsRequest
from polybus.wire.bots import GET_BOTS, Bots
from polybus.wire.catalogue import MarketReply, MarketRequest
from polybus.wire.health import Health
from polybus.wire.history import GET_HISTORY, HistoryPage, HistoryRequest
from polybus.wire.orders import GET_LEDGER, LEDGER_WITHOUT_ROWS, LedgerReport

POLL_SECS = 1.0
ASK_SECS = 1.0
HISTORY_SECS = 10.0
HEALTH_SECS = 3.0
LAST_SEND_SECS = 2.0
SUMMARY_CHECK_SECS = 5.0
SUMMARY_DELAY_US = 60_000_000
"""After midnight, for the last fills to reach the history."""
MAX_MISSED_DAYS = 7
MAX_LOOK_UPS = 20
SOURCES = ("trading", "bots", "feed")
TITLES = {"sim": "polybus (SIMULATED)", "replay": "polybus (REPLAY)"}

log = Log(__name__)


class Notifier:
    def __init__(self, service: Service, redis: Redis, receivers: list[Receiver]) -> None:
        self._service, self._clock, self._settings = service, service.clock, service.settings.notify
        self._membership = Membership("notify", service.member, service.bus, service.clock)
        self._store, self._receivers = StateStore(redis), receivers
        self._state = State()
        self._trackers: dict[str, ProblemTracker] = {}
        self._restored_term: int | None = None
        self._has_redis = True
        self._health: Health | None = None
        self._health_at = float("-inf")
        self._sending: dict[str, asyncio.Task[None]] = {}
        self._results = Counter({"delivered": 0, "failed": 0})

    @property
    def _is_acting(self) -> bool:
        """Whether we lead, and know what earlier leaders have reported."""
        return self._restored_term is not None and self._restored_term == self._membership.term

    @property
    def _now(self) -> float:
        return self._clock.wall_us() / 1e6

    async def run(self) -> None:
        service = self._service
        service.not_ready = lambda: None if self._has_redis else "waiting for Redis"
        service.stats = lambda: {"active": self._is_acting, "waiting": self._waiting(), **self._results}
        service.extend_report = self._add_alerts
        self._export_metrics()
        if not self._receivers:
            log.info("notify.urls is empty, so nothing is sent")
            await service.stopping.wait()
            return
        service.bus.subscribe(subjects.HEALTH, requests.typed_handler(Health, self._on_health))
        service.every(TICK_SECS, self._membership.tick)
        polling = service.every(POLL_SECS, self._poll)
        if self._settings.daily_summary:
            service.spawn(self._keep_summarising())
        await service.stopping.wait()
        polling.cancel()
        if self._sending:
            await asyncio.wait(self._sending.values(), timeout=LAST_SEND_SECS)
        await self._save()
        self._membership.sign_off()

    async def _poll(self) -> None:
        if not self._is_acting:
            await self._take_over()
            return
        ledger, bots = await asyncio.gather(
            self._ask(GET_LEDGER, LEDGER_WITHOUT_ROWS, LedgerReport), self._ask(GET_BOTS, None, Bots)
        )
        if ledger:
            await self._observe("trading", problems.of_trading(ledger, self._clock.wall_us()))
        if bots:
            await self._observe("bots", problems.of_bots(bots), problems.undecided_bots(bots))
        if self._health and self._clock.now() - self._health_at < HEALTH_SECS:
            await self._observe("feed", problems.of_feed(self._health, self._settings.stale_secs))
        await self._save()
        self._send_what_is_due()

    async def _take_over(self) -> None:
        if (term := self._membership.term) is None:
            return
        stored = await self._store.read(otherwise=self._state)
        self._has_redis = stored is not None
        if stored is None:
            return
        stored.outboxes = {each.key: stored.outboxes.get(each.key, Outbox()) for each in self._receivers}
        if stored.summary_day is None or not self._settings.daily_summary:
            stored.summary_day = self._clock.wall_us() // DAY_US
        self._trackers = {source: ProblemTracker(stored.reported.setdefault(source, {})) for source in SOURCES}
        self._state, self._restored_term = stored, term
        log.info("taking the lead")

    async def _save(self) -> None:
        if self._is_acting:
            await self._store.write(self._state)

    async def _ask(self, subject: str, body: object, shape: Any) -> Any:
        """None if there is no answer."""
        with contextlib.suppress(*requests.FAILURES):
            return await requests.ask_once(self._service.bus, subject, body, shape, ASK_SECS)
        return None

    def _on_health(self, health: Health) -> None:
        self._health, self._health_at = health, self._clock.now()

    async def _observe(self, source: str, found: Iterable[Problem], undecided: Collection[str] = ()) -> None:
        """A problem is noted as reported and its line is queued in one step, so both are stored or neither."""
        present, reported = list(found), self._state.reported[source]
        new_markets = {each.market for each in present if each.market and each.key not in reported}
        slugs = await self._slugs(new_markets)
        named = [problems.with_slug(each, slugs) for each in present]
        begun, ended = self._trackers[source].observe(named, self._clock.now(), undecided)
        texts = [*(f"Ended: {each.end_text}" for each in ended), *(each.text for each in begun)]
        self._queue([event_line(text, self._clock.wall_us()) for text in texts])

    async def _slugs(self, markets: Collection[str]) -> dict[str, str]:
        """Of those that the catalogue knows. Only condition ids are asked about, and only a few."""
        ids = sorted(market for market in markets if market.startswith("0x"))[:MAX_LOOK_UPS]
        asked = (self._ask(subjects.GET_MARKET, MarketRequest(market=market), MarketReply) for market in ids)
        return {record.market: record.slug for record in await asyncio.gather(*asked) if record}

    def _queue(self, lines: list[str]) -> None:
        for line in lines:
            log.info("reporting", text=line)
        for outbox in self._state.outboxes.values():
            outbox.add(lines)

    def _send_what_is_due(self) -> None:
        for receiver in self._receivers if self._is_acting else ():
            if receiver.key not in self._sending and (message := self._state.outboxes[receiver.key].due(self._now)):
                self._sending[receiver.key] = self._service.spawn(self._send(receiver, message))

    async def _send(self, receiver: Receiver, message: Message) -> None:
        outbox = self._state.outboxes[receiver.key]
        title = TITLES.get(self._health.source, "polybus") if self._health else "polybus"
        if await receiver.send(title, message.body):
            self._results["delivered"] += 1
            outbox.delivered(message, self._now, self._settings.min_interval_secs)
        else:
            self._results["failed"] += 1
            outbox.failed(self._now)
            log.warning("cannot deliver a message, and will try again", to=receiver.name, failures=outbox.failures)
        await self._save()
        del self._sending[receiver.key]

    async def _keep_summarising(self) -> None:
        while True:
            await asyncio.sleep(SUMMARY_CHECK_SECS)
            today, first = (self._clock.wall_us() - SUMMARY_DELAY_US) // DAY_US, self._state.summary_day
            if self._is_acting and first is not None and first < today:
                try:
                    await self._summarise(range(max(first, today - MAX_MISSED_DAYS), today))
                except requests.FAILURES as error:
                    log.sparingly("cannot make the daily summary yet", cause=str(error))

    async def _summarise(self, days: range) -> None:
        bus, state = self._service.bus, self._state

        async def ask_for_page(request: HistoryRequest) -> HistoryPage:
            page: HistoryPage = await requests.ask(bus, GET_HISTORY, request, HistoryPage, HISTORY_SECS)
            return page

        reply: Accounts = await requests.ask(bus, GET_ACCOUNTS, AccountsRequest(fills=0), Accounts, HISTORY_SECS)
        by_day = {
            (each.account, each.mode): (await read_profit(ask_for_page, each.account, days.stop * DAY_US)).by_day
            for each in reply.accounts
        }
        if self._is_acting and state is self._state:
            for day in days:
                self._queue(summary_lines(day, {account: totals[day] for account, totals in by_day.items()}))
            state.summary_day = days.stop

    def _outboxes(self) -> list[tuple[Receiver, Outbox]]:
        return [(each, self._state.outboxes[each.key]) for each in self._receivers] if self._is_acting else []

    def _waiting(self) -> int:
        return sum(len(outbox.lines) for _, outbox in self._outboxes())

    def _add_alerts(self, report: Report) -> None:
        for receiver, outbox in self._outboxes():
            if outbox.failures:
                waiting = f"{len(outbox.lines)} events wait (`polybus notify test` tries it)"
                report.alerts.append(f"notifications do not reach {receiver.name}; {waiting}")

    def _export_metrics(self) -> None:
        def failing() -> int:
            return sum(outbox.failures > 0 for _, outbox in self._outboxes())

        def replaces_alerts() -> bool:
            return self._settings.replace_alerts and failing() < len(self._outboxes())

        metrics = self._service.metrics
        metrics.counter("notify_messages", "Attempts to send a message", lambda: self._results, "result")
        metrics.gauge("notify_waiting", "Events that wait, summed over the receivers", self._waiting)
        metrics.gauge("notify_failing_receivers", "Receivers whose last message failed", failing)
        metrics.gauge("notify_replaces_alerts", "Whether alerts about the same events are held back", replaces_alerts)


async def run(service: Service) -> None:
    receivers = make_receivers(service.settings.notify.urls)
    async with connect_redis(service.settings) as redis:
        await Notifier(service, redis, receivers).run()
