"""Answers `get.book` and `get.top`. Every worker hears each request, and at most one replies."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

from polybus.runtime.bus.requests import MAX_IN_FLIGHT, may_reply_to
from polybus.runtime.cluster.assignment import partition_of_key
from polybus.runtime.pacing import TokenBucket
from polybus.wire import subjects
from polybus.wire.errors import BAD_REQUEST, NOT_READY, NOT_SUBSCRIBED, OVER_LIMIT, UNKNOWN_MARKET, Failure
from polybus.wire.ids import canonical_id
from polybus.worker.node import Worker
from polybus.worker.publisher import encode

REQUESTS_PER_SEC = 2000
TIME_SHARE = 0.25
"""Of each second, for encoding answers. A deep book takes a few hundred microseconds, and the feed must go on."""


class Replies:
    def __init__(
        self,
        worker: Worker,
        publish: Callable[[str, bytes], None],
        is_listed: Callable[[str], Awaitable[bool | None]],
        spawn: Callable[[Coroutine[Any, Any, None]], asyncio.Task[None]],
    ) -> None:
        """`is_listed` says whether the catalogue has a market, or None if it cannot be read."""
        self._worker, self._context, self._is_listed, self._spawn = worker, worker.context, is_listed, spawn
        self._allowance = TokenBucket(REQUESTS_PER_SEC, 2 * REQUESTS_PER_SEC)
        self._publish, self._time = publish, TokenBucket(TIME_SHARE, TIME_SHARE)
        self._last_secs = 0.0
        self._looking_up = 0

    def receive(self, subject: str, payload: bytes, reply: str) -> None:
        worker, now = self._worker, self._worker.clock.now()
        kind, _, asked = subject.rpartition(".")
        key = canonical_id(asked)
        market = worker.markets.get(key)
        if not (market or self._answers_for_unplanned(key)) or not may_reply_to(reply):
            return
        if not worker.member.has_lease(now):
            return
        allowed = self._allowance.take(now) and self._time.take(now, self._last_secs)
        if not allowed or self._looking_up >= MAX_IN_FLIGHT:
            self._refuse(reply, OVER_LIMIT, "too many requests; try again shortly")
        elif not subjects.is_part(key):
            self._refuse(reply, BAD_REQUEST, "the subject must end in a market's id")
        elif market is None:
            self._looking_up += 1
            self._spawn(self._explain(key, reply))
        elif not market.books:
            self._refuse(reply, NOT_READY, f"there is no book yet: {market.reason or market.status}")
        else:
            self._context.counts.requests["answered"] += 1
            whole, sent_us = kind == subjects.GET_BOOK, self._context.wall_us()
            answer = market.snapshot(sent_us) if whole else market.top_message(market.record, market.tick_size)
            self._publish(reply, encode(answer))
            self._last_secs = min(self._worker.clock.now() - now, TIME_SHARE)

    def _answers_for_unplanned(self, key: str) -> bool:
        """A market outside the plan has no worker, so the one that its bare id hashes to answers for it."""
        worker = self._worker
        return key not in worker.partitions.plan.markets and str(partition_of_key(key)) in worker.member.handover.held

    async def _explain(self, key: str, reply: str) -> None:
        try:
            listed = await self._is_listed(key) if self._worker.partitions.plan.version else None
        finally:
            self._looking_up -= 1
        if key in self._worker.partitions.plan.markets or not self._worker.partitions.plan.version:
            self._refuse(reply, NOT_READY, "the cluster is still subscribing")
        elif listed is False:
            self._refuse(reply, UNKNOWN_MARKET, f"no market in the catalogue has the id {key}")
        else:
            self._refuse(reply, NOT_SUBSCRIBED, f"{key} is not subscribed; follow it first")

    def _refuse(self, reply: str, code: str, message: str) -> None:
        self._context.counts.requests["refused"] += 1
        self._publish(reply, encode(Failure(message, code)))
