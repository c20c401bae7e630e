"""Stands in for the cluster: a bus in this process, on which the recording is published and requests are answered."""

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from operator import attrgetter

import msgspec

from polybus.backtest.loop import MAX_TURNS, NEVER_US, RecordedTimeLoop
from polybus.backtest.player import Player
from polybus.backtest.port import BacktestPort
from polybus.backtest.tally import Tally
from polybus.client.timeline import BookReceiver, ClientTimeline
from polybus.client.tracker import Tracker
from polybus.recording import Recording
from polybus.recording.playback import Playback
from polybus.recording.prepared import Row
from polybus.replay.publisher import ReplayPublisher
from polybus.replay.requests import ReplayRequests
from polybus.runtime.bus.connection import Subscription
from polybus.runtime.bus.local import matches
from polybus.runtime.config.trading import AccountSettings, StrategySettings, TraderSettings
from polybus.runtime.ports import Handler
from polybus.trading.requests import AccountRequests
from polybus.wire import accounts, subjects
from polybus.wire.accounts import AccountUpdate
from polybus.wire.books import Snapshot, Status, Update
from polybus.wire.errors import RequestError
from polybus.wire.market import Lifecycle
from polybus.wire.replay import ReplayEnd

OPENING_US = 10_000_000
"""A recorder gets its first records and books within this long of its start."""
OPENING_PAUSE_SECS = 0.5
TURNS_PER_MARKET = 20
ENDED = "the recording has ended"
COUNTED = (accounts.PLACE, accounts.PLACE_BATCH, accounts.SPLIT)
"""The requests whose refusals the result counts."""

_encode = msgspec.json.Encoder().encode
_due_us = attrgetter("due_us")


@dataclass(eq=False)
class _Ticks:
    """A task that waits in `next_tick`."""

    due_us: int
    secs: Callable[[], float]
    has_work: Callable[[], bool]
    woken: asyncio.Future[None]


def _wake(sleeper: asyncio.Future[None]) -> None:
    if not sleeper.done():
        sleeper.set_result(None)


class RecordedCluster(ClientTimeline):
    """A request takes no time. Only orders and cancels do, on their way to the book."""

    tick_secs = 1.0
    current = True

    def __init__(
        self,
        recording: Recording,
        playback: Playback,
        rows: Iterator[Row],
        strategies: StrategySettings,
        trader: TraderSettings,
        configured: Mapping[str, AccountSettings],
    ) -> None:
        super().__init__({}, float("inf"))
        self._trackers: dict[Subscription, Tracker] = {}
        self._playback, self._opened_us = playback, recording.start_us + OPENING_US
        playback.tops = False
        self.loop = RecordedTimeLoop(playback.at_us)
        self.finished = asyncio.Event()
        self.refusals: Counter[str] = Counter()
        self.publisher = ReplayPublisher(strategies, trader, playback, self._hand_over, accounts=configured)
        self._backtest = self.publisher.backtest
        self._backtest.system.engines["paper"].sessions.can_fall_silent = False
        self.tally = Tally(self._backtest, playback)
        self._answers = ReplayRequests(recording, playback, self.publisher)
        self._trading = AccountRequests(BacktestPort(self._backtest, self._answers.record)).answers
        self._player = Player(rows, playback, self.publisher, self.tally, self.loop, self._trackers_on)
        self._ticks: list[_Ticks] = []
        self.loop.resume, self.loop.step = self._player.resume, self._step
        self.now, self.pull = self.loop.time, self.loop.pull  # type: ignore[method-assign]
        self.publisher.open()

    def now_us(self) -> int:
        return self.loop.at_us

    async def sleep(self, secs: float) -> None:
        """While nothing else has to run, the recording plays on in this call, and the event loop needs no turn."""
        loop = self.loop
        wake_us = loop.origin_us + round(min(loop.time() + secs, 1e12) * 1e6)
        if wake_us <= loop.at_us:
            await asyncio.sleep(secs)
        elif not loop.play_to(wake_us):
            woken = loop.create_future()
            timer = loop.call_at((wake_us - loop.origin_us) / 1e6, _wake, woken)
            try:
                await woken
            finally:
                timer.cancel()

    async def next_tick(self, secs: Callable[[], float], has_work: Callable[[], bool]) -> None:
        ticks = _Ticks(self.loop.at_us + round(secs() * 1e6), secs, has_work, self.loop.create_future())
        self._ticks.append(ticks)
        self.loop.horizon_us = 0
        try:
            await ticks.woken
        finally:
            self._ticks.remove(ticks)

    def subscribe(self, subject: str, handler: Handler, on_loss: Callable[[str], None] | None = None) -> Subscription:
        if matches(".".join(subject.split(".")[:3]), f"{subjects.PREFIX}.top"):
            self._playback.tops = True
        self._player.forget_all()
        return self._local.add(Subscription(subject, handler))

    def subscribe_books(self, subject: str, receiver: BookReceiver) -> Subscription:
        assert isinstance(receiver, Tracker)
        subscription = super().subscribe_books(subject, receiver)
        self._trackers[subscription] = receiver
        return subscription

    def unsubscribe(self, subscription: Subscription) -> None:
        self._local.remove(subscription)
        self._player.forget_all()
        if (tracker := self._trackers.pop(subscription, None)) and tracker not in self._trackers.values():
            self._player.stop_sharing(tracker)

    async def request(self, subject: str, payload: bytes = b"", timeout: float = 2) -> bytes:
        await asyncio.sleep(0)
        self.loop.max_turns = MAX_TURNS + TURNS_PER_MARKET * len(self._playback.markets)
        self._player.catch_up()
        self.publisher.advance(self.loop.at_us)
        try:
            if answer := self._trading.get(subject):
                return _encode(await answer(self._backtest.system, payload))
            return _encode(await self._answers.answer(subject, payload))
        except RequestError as error:
            self.refusals.update([error.code] if subject in COUNTED else [])
            return _encode(error.failure)
        finally:
            self._backtest.commit()
            self.loop.horizon_us = 0

    def raise_failure(self) -> None:
        """Such as a damaged file."""
        if self._player.failure:
            raise self._player.failure

    async def await_markets(self) -> None:
        """A cluster has its markets before a bot starts, while a recording gets them over its first moments."""
        markets, before = self._playback.markets, 0
        while self.loop.at_us < self._opened_us and not self.finished.is_set():
            if markets and len(markets) == before and all(market.epoch for market in markets.values()):
                break
            before = len(markets)
            await asyncio.sleep(OPENING_PAUSE_SECS)
        self._opened_us = 0

    def _trackers_on(self, subject: str) -> list[Tracker] | None:
        """None if something else listens too, or a tracker listens twice."""
        subscriptions = self._local[subject]
        trackers = dict.fromkeys(filter(None, map(self._trackers.get, subscriptions)))
        return list(trackers) if len(trackers) == len(subscriptions) else None

    def _step(self, until_us: int) -> bool:
        """Move the horizon past the row that waits, or else go to the next instant at which something is due."""
        loop, tally, next_us = self.loop, self.tally, self._player.next_us
        if next_us is None:
            if not self.finished.is_set():
                self._finish()
                return True
            loop.at_us = max(loop.at_us, until_us)
            return False
        while True:
            due_us = min(self._backtest.due_us, tally.due_us)
            ticks = min(self._ticks, key=_due_us, default=None)
            loop.horizon_us = min(due_us, until_us, ticks.due_us if ticks else NEVER_US)
            if next_us < loop.horizon_us:
                return True
            loop.at_us = max(loop.at_us, loop.horizon_us)
            if self._backtest.due_us == loop.horizon_us:
                self._player.catch_up()
            if due_us == loop.horizon_us:
                self.publisher.advance(loop.at_us)
                tally.advance()
                return True
            if ticks is None or ticks.due_us > loop.horizon_us:
                return False
            if self._tick(ticks):
                return True

    def _tick(self, ticks: _Ticks) -> bool:
        """Returns whether it has woken its task."""
        ticks.due_us += round(ticks.secs() * 1e6)
        if has_work := ticks.has_work():
            _wake(ticks.woken)
        return has_work

    def _finish(self) -> None:
        self.publisher.advance(self.loop.at_us)
        self.tally.finish()
        self.publisher.close(ENDED)
        messages = self.tally.events
        self.replay_end = ReplayEnd(
            replay="backtest", at_us=self.loop.at_us, messages=messages, complete=True, reason=ENDED
        )
        for stream in self.streams():
            stream.end()
        self.finished.set()

    def _hand_over(self, subject: str, message: object) -> None:
        subscriptions, tally = self._local[subject], self.tally
        if type(message) is Update or isinstance(message, Snapshot | Status):
            tally.events += 1
            if subscriptions and tally.availability.statuses.get(message.market) != message.status:
                tally.availability.note(message.market, message.status, self._backtest.now_us())
        elif isinstance(message, AccountUpdate):
            tally.note(message)
        elif isinstance(message, Lifecycle) and message.record.final_payouts() is not None:
            tally.note_result(message.record)
        for subscription in subscriptions:
            if type(message) is Update and (tracker := self._trackers.get(subscription)):
                tracker.receive(message)
            else:
                subscription.on_message(subject, _encode(message), "")
