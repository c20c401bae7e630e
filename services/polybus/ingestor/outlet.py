"""Collects what an ingestor has to say during one turn of the loop, and publishes it."""

from collections import Counter, defaultdict

import msgspec

from polybus.exchange.sequence import SequenceRule
from polybus.exchange.stream import Notice
from polybus.runtime.cluster.assignment import PARTITIONS
from polybus.runtime.messages import feed, reports
from polybus.runtime.ports import Port

_SUBJECTS = [f"{feed.SUBJECT}.{partition}" for partition in range(PARTITIONS)]


class Outlet:
    def __init__(self, me: str, port: Port, rule: SequenceRule) -> None:
        self.recv_us = 0
        """When the frame now being handled arrived."""
        self.records: defaultdict[int, list[feed.Record]] = defaultdict(list)
        self.messages: list[tuple[str, bytes]] = []
        self.partitions: Counter[int] = Counter()
        """How many markets we have in each."""
        self._me, self._port, self._rule = me, port, rule
        self._seqs = [0] * PARTITIONS
        self._sent = [float("-inf")] * PARTITIONS

    def notify(self, notice: Notice) -> None:
        self.messages.append((reports.NOTICES, msgspec.json.encode(notice)))

    def keep_alive(self, now: float) -> None:
        """An empty batch tells a worker that we are alive and that it has missed nothing."""
        for partition, markets in self.partitions.items():
            if markets and now - self._sent[partition] >= feed.IDLE_SECS:
                self.records.setdefault(partition, [])

    def flush(self, now: float) -> None:
        for partition, records in self.records.items():
            self._seqs[partition] = seq = self._seqs[partition] + 1
            self._sent[partition] = now
            batch = feed.Batch(self._me, seq, now, records, self._rule.trusted)
            self._port.publish(_SUBJECTS[partition], feed.encode(batch))
        self.records.clear()
        if self.messages:
            for subject, payload in self.messages:
                self._port.publish(subject, payload)
            self.messages.clear()

    def discard(self) -> None:
        """Drop what is waiting, leaving a hole in each sequence so that workers know."""
        for partition in self.records:
            self._seqs[partition] += 1
        self.records.clear()
        self.messages.clear()
