"""Collects what an ingestor has to publish during one turn of the loop, and sends one batch to each subscriber."""

from dataclasses import dataclass

import msgspec

from polybus.exchange.sequence import SequenceRule
from polybus.exchange.stream import Notice
from polybus.runtime.cluster.membership import TIMEOUT_SECS
from polybus.runtime.messages import feed, reports
from polybus.runtime.messages.feed import EVERY_PARTITION
from polybus.runtime.ports import Clock, Port

_BROKEN = -1


@dataclass(slots=True)
class _Subscriber:
    subject: str
    partitions: int = 0
    wants_raw: bool = False
    heard_at: float = 0.0
    sent_at: float = float("-inf")
    turn: int = _BROKEN


class BatchPublisher:
    def __init__(self, me: str, port: Port, clock: Clock, rule: SequenceRule) -> None:
        self.recv_us = 0
        """When the frame now being handled arrived."""
        self.wants_raw = False
        self.records: list[feed.Record] = []
        self.messages: list[tuple[str, bytes]] = []
        self._me, self._port, self._clock, self._rule = me, port, clock, rule
        self._subscribers: dict[str, _Subscriber] = {}
        self._turn = 0
        port.subscribe(feed.INTEREST, self._hear_interest)

    def notify(self, notice: Notice) -> None:
        self.messages.append((reports.NOTICES, msgspec.json.encode(notice)))

    def flush(self, now: float) -> None:
        """An empty batch tells a subscriber that we are alive and that it has missed nothing."""
        self._turn = turn = self._turn + 1
        everything, self.records = self.records, []
        for subscriber in self._subscribers.values():
            wanted = subscriber.partitions
            records = everything if wanted == EVERY_PARTITION else [r for r in everything if wanted >> r.partition & 1]
            if records or now - subscriber.sent_at >= feed.IDLE_SECS:
                batch = feed.Batch(self._me, turn, subscriber.turn, now, wanted, records, self._rule.trusted)
                subscriber.turn, subscriber.sent_at = turn, now
                self._port.publish(subscriber.subject, feed.encode(batch))
        if self.messages:
            for subject, payload in self.messages:
                self._port.publish(subject, payload)
            self.messages.clear()

    def discard(self) -> None:
        """Drop what is waiting, and break each subscriber's sequence so that it knows."""
        for subscriber in self._subscribers.values():
            subscriber.turn = _BROKEN
        self.records.clear()
        self.messages.clear()

    def forget_silent(self, now: float) -> None:
        """A worker whose lease has run out has given up its partitions."""
        for name in [name for name, each in self._subscribers.items() if now - each.heard_at > 2 * TIMEOUT_SECS]:
            del self._subscribers[name]
        self.wants_raw = any(each.wants_raw for each in self._subscribers.values())

    def _hear_interest(self, subject: str, payload: bytes, reply: str) -> None:
        interest = feed.decode_interest(payload)
        subscriber = self._subscribers.setdefault(interest.member, _Subscriber(f"{feed.SUBJECT}.{interest.member}"))
        subscriber.heard_at, subscriber.wants_raw = self._clock.now(), interest.wants_raw
        self.wants_raw |= interest.wants_raw
        if subscriber.partitions != interest.partitions:
            subscriber.partitions, subscriber.sent_at = interest.partitions, float("-inf")
