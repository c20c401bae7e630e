"""The live executor: carries out the tracker's requests, and feeds it the venue's replies and user channel."""

import asyncio
import time
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from typing import Any, TypeVar
from urllib.parse import urlsplit

import aiohttp
import msgspec

from polybus.exchange.executor import Reporter, Signed, StateChanged
from polybus.exchange.trading import Holdings
from polybus.polymarket.trading.messages import Cancel, Failed, Read, decode_events
from polybus.polymarket.trading.sdk import failure
from polybus.polymarket.trading.session import Session
from polybus.polymarket.trading.tracker import OrderTracker
from polybus.runtime.log import Log
from polybus.runtime.pacing import Backoff
from polybus.wire.accounts import Order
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


class PolymarketExecutor:
    """The user channel is read here and not by the SDK, which reconnects and drops events without saying so."""

    def __init__(self, session: Session, report: Reporter, holdings: Holdings) -> None:
        self._session, self._sdk, self._report = session, session.sdk, report
        # A step of the wall clock must not cut a wait short, or hold a heartbeat back.
        self._epoch = time.time() - time.monotonic()
        self._tracker = OrderTracker(session.settings.live, report, holdings, self._now())
        self._redeemable: list[Redeemable] | None = None
        self._stopped = False
        self._requests: set[asyncio.Task[None]] = set()
        self._errors = asyncio.Queue[Exception]()

    def refusal(self, record: Market, source: str) -> str | None:
        expected = self._session.hosts.source
        if (source, record.source) != (expected, expected):
            other = record.source if source == expected else source
            return f"its prices have the source {other!r}, and live orders need {expected!r}"
        if record.fee is None:
            return "the market's fee is not known"
        return "the executor has stopped" if self._stopped else self._tracker.refusal(self._now())

    def prepare(self, order: Order, record: Market) -> bool:
        def signed(result: Signed | Failed, now: float) -> None:
            if isinstance(result, Failed):
                self._report(StateChanged(order.id, "rejected", f"not signed: {result.reason}"))
            else:
                self._report(result)

        self._start(self._sdk.sign(order), signed)
        return False

    def submit(self, order: Order, record: Market, signed: Signed | None) -> None:
        assert signed is not None
        self._start_due()
        if not self._stopped and self._tracker.submit(order, record, signed.venue_id, self._now()):
            self._start(self._sdk.post(signed), partial(self._tracker.posted, signed.venue_id))

    def cancel(self, orders: Sequence[Order]) -> None:
        self._tracker.cancel(orders)
        self._start_due()

    def reconcile(self, orders: Sequence[tuple[Order, Market]]) -> None:
        self._tracker.adopt(orders, self._now())

    def settle(self, order: Order) -> None:
        self._tracker.settle(order, self._now())

    def stop(self) -> None:
        self._stopped = True

    def wallet(self) -> Wallet:
        hosts = self._session.hosts
        return Wallet(
            address=self._sdk.wallet,
            venue=urlsplit(hosts.api_url).netloc.rpartition("@")[2],
            simulated=hosts.simulator is not None,
            cash=self._tracker.balances.cash,
            redeemable=self._redeemable,
            refusal=self._tracker.refusal(self._now()),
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
            self._stopped = True

    def _now(self) -> float:
        return self._epoch + time.monotonic()

    def _start_due(self) -> None:
        for request in () if self._stopped else self._tracker.due(self._now()):
            if isinstance(request, Cancel):
                self._start(self._sdk.cancel(request.ids), partial(self._tracker.cancelled, request))
            elif isinstance(request, Read):
                self._start(self._sdk.read(request), partial(self._tracker.read, request))
            else:
                self._start(self._sdk.heartbeat(), lambda got, now: self._tracker.heartbeat_sent(got is None, now))

    def _start(self, work: Coroutine[Any, Any, T], then: Callable[[T | Failed, float], None]) -> None:
        async def request() -> None:
            result: T | Failed
            try:
                result = await work
            except Exception as error:
                result = failure(error)
                log.sparingly("a request to the venue failed", reason=result.reason)
            if self._stopped:
                return
            try:
                then(result, self._now())
                self._start_due()
            except Exception as error:  # a fault of our own ends `run`, and with it the heartbeats
                self._errors.put_nowait(error)

        self._requests.add(task := asyncio.create_task(request()))
        task.add_done_callback(self._requests.discard)

    async def _follow_channel(self) -> None:
        failures = 0
        while True:
            dialled = time.monotonic()
            try:
                await self._listen()
                log.sparingly("the venue closed the user channel")
            except (aiohttp.ClientError, OSError) as error:
                log.sparingly("lost the venue's user channel", reason=str(error) or type(error).__name__)
            self._tracker.channel(False, self._now())
            failures = 1 if time.monotonic() - dialled > SILENCE_SECS else failures + 1
            await asyncio.sleep(REDIAL.wait(failures))

    async def _listen(self) -> None:
        async with asyncio.timeout(SILENCE_SECS) as silence:
            async with self._session.http.ws_connect(self._session.hosts.user_channel) as socket:
                await socket.send_json({"type": "user", "auth": self._sdk.auth})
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

    def _hear(self, text: str) -> None:
        try:
            events = decode_events(text)
        except msgspec.DecodeError as error:
            log.sparingly("cannot read a message of the user channel", reason=str(error))
            self._tracker.missed_event(self._now())
            return
        for event in () if self._stopped else events:
            self._tracker.event(event, self._now())
        self._start_due()

    async def _read_positions(self) -> None:
        while True:
            try:
                self._redeemable = await self._sdk.redeemable()
            except Exception as error:
                log.sparingly("cannot read what is ready to redeem", reason=failure(error).reason)
            await asyncio.sleep(POSITIONS_EVERY * self._session.settings.live.reconcile_secs)


async def _ping(socket: aiohttp.ClientWebSocketResponse) -> None:
    try:
        while True:
            await socket.send_str("PING")
            await asyncio.sleep(PING_SECS)
    except ConnectionError:
        return
