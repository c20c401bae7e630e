"""Stands in for the cluster: a bus in this process, on which the recording is published and requests are answered."""

import asyncio
from collections import Counter
from collections.abc import Callable, Mapping

import msgspec

from polybus.backtest.loop import RecordedTimeLoop
from polybus.backtest.port import BacktestPort
from polybus.backtest.result import Tally
from polybus.client.timeline import ClientTimeline, Paced
from polybus.recording import Recording
from polybus.recording.reader import Cursor
from polybus.replay.publisher import ReplayPublisher
from polybus.replay.requests import ReplayRequests
from polybus.runtime.bus.connection import Subscription
from polybus.runtime.bus.local import matches
from polybus.runtime.config.trading import AccountSettings, StrategySettings, TraderSettings
from polybus.runtime.ports import Handler
from polybus.trading.requests import AccountRequests
from polybus.wire import accounts, subjects
from polybus.wire.accounts import AccountUpdate
from polybus.wire.books import BookMessage, Snapshot, Status, Update
from polybus.wire.errors import RequestError
from polybus.wire.replay import ReplayEnd

ENDED = "the recording has ended"
COUNTED = (accounts.PLACE, accounts.PLACE_BATCH, accounts.SPLIT)
"""The requests whose refusals the result counts."""

_encode = msgspec.json.Encoder().encode


class RecordedCluster(ClientTimeline):
    """A request takes no time. Only orders and cancels do, on their way to the book."""

    tick_secs = 1.0
    current = True

    def __init__(
        self,
        recording: Recording,
        cursor: Cursor,
        strategies: StrategySettings,
        trader: TraderSettings,
        configured: Mapping[str, AccountSettings],
    ) -> None:
        super().__init__({}, float("inf"))
        self._book_handlers: dict[Subscription, Callable[[BookMessage], None]] = {}
        self._playback, self._lines = cursor
        self._playback.tops = False
        self.loop = RecordedTimeLoop(self._playback.at_us, self._step)
        self.finished = asyncio.Event()
        self.refusals: Counter[str] = Counter()
        self.publisher = ReplayPublisher(strategies, trader, self._playback, self._hand_over, accounts=configured)
        self._backtest = self.publisher.backtest
        self.tally = Tally(self._backtest, self._playback)
        self._answers = ReplayRequests(recording, self._playback, self.publisher)
        self._trading = AccountRequests(BacktestPort(self._backtest, self._answers.record)).answers
        self._next = next(self._lines, None)
        self._failure: Exception | None = None
        self.now = self.loop.time  # type: ignore[method-assign]
        self.publisher.open()

    def now_us(self) -> int:
        return self.loop.at_us

    def pull(self, stream: Paced) -> bool:
        return self.loop.play_until(stream.has_items)

    def subscribe(self, subject: str, handler: Handler, on_loss: Callable[[str], None] | None = None) -> Subscription:
        if matches(".".join(subject.split(".")[:3]), f"{subjects.PREFIX}.top"):
            self._playback.tops = True
        return self._local.add(Subscription(subject, handler))

    def subscribe_books(
        self, subject: str, on_book: Callable[[BookMessage], None], on_loss: Callable[[str], None]
    ) -> Subscription:
        subscription = super().subscribe_books(subject, on_book, on_loss)
        self._book_handlers[subscription] = on_book
        return subscription

    def unsubscribe(self, subscription: Subscription) -> None:
        self._local.remove(subscription)
        self._book_handlers.pop(subscription, None)

    async def request(self, subject: str, payload: bytes = b"", timeout: float = 2) -> bytes:
        await asyncio.sleep(0)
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

    def raise_failure(self) -> None:
        """Such as a damaged file."""
        if self._failure:
            raise self._failure

    def _step(self, until_us: int) -> bool:
        """One line, or one instant at which an order or a sample is due."""
        line, loop, tally = self._next, self.loop, self.tally
        if line is None:
            if not self.finished.is_set():
                self._finish()
                return True
            loop.at_us = max(loop.at_us, until_us)
            return False
        due_us = self._backtest.due_us if self._backtest.due_us < tally.due_us else tally.due_us
        if line.at_us < due_us and line.at_us < until_us:
            loop.at_us = line.at_us
            try:
                self.publisher.play(line)
                self._next = next(self._lines, None)
            except Exception as error:  # this can run inside the bot's `async for`, which must not catch it
                self._next, self._failure = None, error
            return True
        loop.at_us = max(loop.at_us, min(due_us, until_us))
        if until_us < due_us:
            return False
        self.publisher.advance(loop.at_us)
        if tally.due_us <= loop.at_us:
            tally.sample()
        return True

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
            if subscriptions and tally.statuses.get(message.market) != message.status:
                tally.note_status(message.market, message.status)
        elif isinstance(message, AccountUpdate):
            tally.note(message)
        for subscription in subscriptions:
            if type(message) is Update and (on_book := self._book_handlers.get(subscription)):
                on_book(message)
            else:
                subscription.on_message(subject, _encode(message), "")
