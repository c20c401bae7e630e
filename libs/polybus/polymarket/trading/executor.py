"""The live executor: carries out the tracker's requests, and feeds it the venue's replies and user channel."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlsplit

import aiohttp

from polybus.exchange.executor import (
    InheritedOrder,
    LastCheck,
    Placement,
    Refusal,
    Reporter,
    Signed,
    StateChanged,
)
from polybus.polymarket.trading.availability import MAX_BATCH
from polybus.polymarket.trading.clob import ORDERS_PER_POST, Clob
from polybus.polymarket.trading.hosts import Hosts, read_region
from polybus.polymarket.trading.messages import Accepted, Cancel, Failed, Heartbeat, Read
from polybus.polymarket.trading.refusals import VENUE_UNAVAILABLE
from polybus.polymarket.trading.relayer import Relayer
from polybus.polymarket.trading.sdk import Sdk
from polybus.polymarket.trading.tracker import OrderTracker
from polybus.polymarket.trading.transaction_tracker import ReadStatus, Submit, TransactionTracker
from polybus.runtime.config.live import LiveSettings
from polybus.runtime.log import Log, redact
from polybus.runtime.pacing import Backoff
from polybus.wire.accounts import Block, Order
from polybus.wire.live import Redeemable, Wallet
from polybus.wire.market import Market

T = TypeVar("T")
log = Log(__name__)
TICK_SECS = 0.05
PING_SECS = 10
SILENCE_SECS = 25
REDIAL = Backoff(0.2, 10)
POSITIONS_EVERY = 4
"""What is ready to redeem is read once in this many periods of reconciliation."""
STOPPED = Refusal(VENUE_UNAVAILABLE, "the executor has stopped")


class VenueAccess(NamedTuple):
    """What logging in has given."""

    hosts: Hosts
    sdk: Sdk
    clob: Clob
    relayer: Relayer
    http: aiohttp.ClientSession


class PolymarketExecutor:
    """The user channel is read here and not by the SDK, which reconnects and drops events without saying so."""

    max_batch: int | None = MAX_BATCH
    shows_in_book = True

    def __init__(self, access: VenueAccess, settings: LiveSettings, report: Reporter) -> None:
        self._hosts, self._sdk, self._clob, self._relayer, self._http = access
        self._settings, self._report = settings, report
        # A step of the wall clock must not cut a wait short, or hold a heartbeat back.
        self._epoch = time.time() - time.monotonic()
        self._tracker = OrderTracker(settings, report, self._sdk.wallet, self._now())
        self.transactions = TransactionTracker(report, self._now, self._hosts.source, self._relayer.unavailable)
        self._redeemable: list[Redeemable] | None = None
        self._stopped = False
        self._requests: set[asyncio.Task[None]] = set()
        self._errors = asyncio.Queue[Exception]()

    @property
    def oddities(self) -> Mapping[str, int]:
        return self._clob.reader.oddities

    def refusal(self, batch: Sequence[Placement]) -> Refusal | None:
        if self._stopped:
            return STOPPED
        expected = self._hosts.source
        for order, record, _ in batch:
            if other := next((source for source in (order.source, record.source) if source != expected), None):
                return Refusal(
                    VENUE_UNAVAILABLE, f"its prices have the source {other!r}, and live orders need {expected!r}"
                )
            if record.fee is None:
                return Refusal(VENUE_UNAVAILABLE, "the market's fee is not known")
        why = self._tracker.refusal([each.order for each in batch], self._now())
        return None if why is None else Refusal(VENUE_UNAVAILABLE, why)

    def blocks(self) -> list[Block]:
        obstacles = self._tracker.availability.obstacles(self._now())
        return [Block(mode="live", code=VENUE_UNAVAILABLE, cause=each.cause, remedy=each.remedy) for each in obstacles]

    def prepare(self, order: Order, record: Market) -> bool:
        def signed(result: Signed | Failed, now: float) -> None:
            if isinstance(result, Failed):
                self._report(StateChanged(order.id, "rejected", "not_signed", result.text))
            else:
                self._report(result)

        self._start(self._sign(order), signed)
        return False

    def submit(self, batch: Sequence[Placement], last_check: LastCheck) -> None:
        self._start_due()
        self._tracker.submit(batch, self._now())
        for start in range(0, len(batch), ORDERS_PER_POST):
            self._post(batch[start : start + ORDERS_PER_POST], last_check)

    def cancel(self, orders: Sequence[Order]) -> None:
        self._tracker.cancel(orders)
        self._start_due()

    def adopt(self, orders: Sequence[InheritedOrder]) -> None:
        self._tracker.adopt(orders, self._now())

    def read_wallet(self, tokens: Sequence[str], *, at_once: bool) -> None:
        self._tracker.read_wallet(tokens, at_once, self._now())

    def end_unknown(self, order: Order) -> None:
        self._tracker.end_unknown(order, self._now())

    def stop(self) -> None:
        self._stopped = True
        for request in self._requests:
            request.cancel()

    def wallet(self) -> Wallet:
        return Wallet(
            address=self._sdk.wallet,
            venue=urlsplit(self._hosts.api_url).netloc.rpartition("@")[2],
            simulated=self._hosts.simulator is not None,
            cash=self._tracker.cash,
            redeemable=self._redeemable,
            refusal=next(map(str, self.blocks()), None),
        )

    async def run(self) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._follow_channel())
                tasks.create_task(self._read_positions())
                while self._errors.empty():
                    self._start_due()
                    await asyncio.sleep(TICK_SECS)
                raise self._errors.get_nowait()
        finally:
            self.stop()

    def _now(self) -> float:
        return self._epoch + time.monotonic()

    async def _sign(self, order: Order) -> Signed:
        if self._tracker.needs_refresh(order) and await self._clob.refresh_balance(order.token) is None:
            self._tracker.refreshed(order.token)
        return await self._sdk.sign(order)

    def _post(self, batch: Sequence[Placement], last_check: LastCheck) -> None:
        orders = {signed.venue_id: order for order, _, signed in batch if signed}
        bodies = {signed.venue_id: self._sdk.body_of(signed) for _, _, signed in batch if signed}

        def check() -> Refusal | None:
            return STOPPED if self._stopped else next(filter(None, map(last_check, orders.values())), None)

        def posted(result: dict[str, Accepted | Failed] | Refusal | Failed, now: float) -> None:
            for venue_id in orders:
                if isinstance(result, Refusal):
                    self._tracker.withheld(venue_id, result, now)
                else:
                    self._tracker.posted(venue_id, result if isinstance(result, Failed) else result[venue_id], now)

        self._start(self._clob.post(bodies, check), posted)

    def _start_due(self) -> None:
        tracker, clob = self._tracker, self._clob
        for request in () if self._stopped else tracker.due(self._now()):
            if isinstance(request, Cancel):
                self._start(clob.cancel(request.ids), partial(tracker.cancelled, request))
            elif isinstance(request, Read):
                self._start(clob.read(request), partial(tracker.read, request))
            elif isinstance(request, Heartbeat):
                self._start(clob.heartbeat(), partial(tracker.availability.heartbeat_sent, request))
            else:
                self._start(self._is_region_allowed(), tracker.availability.region_checked)
        self._start_due_at_relayer()

    def _start_due_at_relayer(self) -> None:
        tracker, relayer = self.transactions, self._relayer
        for request in () if self._stopped else tracker.due():
            if isinstance(request, Submit):
                self._start(relayer.submit(request.calls, request.may_send), partial(tracker.submitted, request))
            elif isinstance(request, ReadStatus):
                self._start(relayer.status(request.venue_id), partial(tracker.status_read, request))
            else:
                self._start(relayer.activity(request.since_s), tracker.activity_read)

    def _start(self, work: Coroutine[Any, Any, T], then: Callable[[T | Failed, float], None]) -> None:
        async def request() -> None:
            result: T | Failed
            try:
                result = await work
            except Exception as error:
                result = Failed(_describe(error))
                log.sparingly("a request to the venue failed", reason=result.text)
            if self._stopped:
                return
            try:
                then(result, self._now())
                self._start_due()
            except Exception as error:  # a fault of our own ends `run`, and with it the heartbeats
                self._errors.put_nowait(error)

        def forget(task: asyncio.Task[None]) -> None:
            self._requests.discard(task)
            work.close()  # it never began if the task was cancelled at once

        self._requests.add(task := asyncio.create_task(request()))
        task.add_done_callback(forget)

    async def _is_region_allowed(self) -> bool:
        return not (await read_region(self._http, self._hosts)).blocked

    async def _follow_channel(self) -> None:
        failures = 0
        while True:
            dialled = time.monotonic()
            try:
                await self._listen()
                log.sparingly("the venue closed the user channel")
            except (aiohttp.ClientError, OSError) as error:
                log.sparingly("lost the venue's user channel", reason=_describe(error))
            self._tracker.channel(False, self._now())
            failures = 1 if time.monotonic() - dialled > SILENCE_SECS else failures + 1
            await asyncio.sleep(REDIAL.wait(failures))

    async def _listen(self) -> None:
        login = self._sdk.login
        auth = {"apiKey": login.api_key, "secret": login.secret, "passphrase": login.passphrase}
        async with asyncio.timeout(SILENCE_SECS) as silence, self._http.ws_connect(self._hosts.user_channel) as socket:
            await socket.send_json({"type": "user", "auth": auth})
            pinging, connected = asyncio.create_task(_ping(socket)), False
            try:
                async for message in socket:
                    if message.type is aiohttp.WSMsgType.ERROR:
                        break
                    silence.reschedule(asyncio.get_running_loop().time() + SILENCE_SECS)
                    if not connected:  # the first answer shows that the venue has taken the subscription
                        connected = True
                        self._tracker.channel(True, self._now())
                    if message.data != "PONG":
                        self._hear(message.data)
            finally:
                pinging.cancel()

    def _hear(self, text: str | bytes) -> None:
        for event in () if self._stopped else self._clob.reader.events(text):
            self._tracker.event(event, self._now())
        self._start_due()

    async def _read_positions(self) -> None:
        while True:
            try:
                self._redeemable = await self._sdk.redeemable()
            except Exception as error:
                log.sparingly("cannot read what is ready to redeem", reason=_describe(error))
            await asyncio.sleep(POSITIONS_EVERY * self._settings.reconcile_secs)


def _describe(error: Exception) -> str:
    return redact(str(error) or type(error).__name__)[:200]


async def _ping(socket: aiohttp.ClientWebSocketResponse) -> None:
    try:
        while True:
            await socket.send_str("PING")
            await asyncio.sleep(PING_SECS)
    except ConnectionError:
        return
