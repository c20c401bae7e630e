"""One strategy on one group of markets: when to walk the depth, and the life of the opportunity found there."""

import hashlib
import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Final

from msgspec.structs import replace

from polybus.book import MarketView, spell
from polybus.runtime.config.trading import StrategySettings
from polybus.strategy.ladder import crossed, tradable
from polybus.strategy.money import MICRO, exact, round_down, total
from polybus.strategy.protocol import Proposal, StrategyKind
from polybus.wire.arb import GONE, UNVERIFIED, Leg, Opportunity

NEVER: Final = 2**62
LEGS_PER_INTERVAL: Final = 6
"""Pricing costs time for each leg, so a larger open basket is brought up to date less often."""


@dataclass
class Tally:
    """Counts by strategy."""

    messages: Counter[tuple[str, str]] = field(default_factory=Counter)
    """And by type, with `repeated` for an unchanged one."""
    walks: Counter[str] = field(default_factory=Counter)
    bad_books: Counter[str] = field(default_factory=Counter)
    """Signals withheld because a book was crossed or not verified."""


class Watch:
    """Its owner reports changes with `touch` and `drop`, and calls `run` at `due_us`."""

    def __init__(
        self,
        kind: StrategyKind,
        scope_id: str,
        views: dict[str, MarketView],
        settings: StrategySettings,
        tally: Tally,
        emit: Callable[[Opportunity], None],
    ) -> None:
        self.kind, self.strategy = kind, kind.make()
        self.promising = False
        self.open: Opportunity | None = None
        self.due_us = NEVER
        self._key = f"{kind.name}:{scope_id}"
        self._views, self._settings, self._tally, self._emit = views, settings, tally, emit
        self._interval_us, self._repeat_us = settings.interval_ms * 1000, settings.ttl_ms * 1000 // 3
        self._recv_us = self._rested_us = 0
        self._counted_bad = False
        self._found_us: int | None = None
        self._doubted_us: int | None = None

    def touch(self, now_us: int, recv_us: int) -> None:
        """A book changed while the screen passes."""
        self.promising = True
        self._recv_us = recv_us
        if self._found_us is None or self.open:  # else a walk is already set for when it has lasted
            self.due_us = min(self.due_us, max(now_us, self._rested_us))

    def has_leg(self, market: str) -> bool:
        return self.open is not None and any(leg.market == market for leg in self.open.legs)

    def drop(self, reason: str, now_us: int) -> None:
        """Close what is open, and forget what was about to be."""
        if self.open:
            self._send(replace(self.open, type="closed", reason=reason, sent_us=now_us, expires_us=now_us), "closed")
        self.open, self.due_us = None, NEVER
        self._found_us = self._doubted_us = None
        self._counted_bad = False
        self._rested_us = min(self._rested_us, now_us + self._interval_us)

    @exact
    def run(self, now_us: int) -> None:
        """Walk the depth. Even a repeat is computed afresh, so nothing is announced from memory."""
        self._rested_us = now_us + self._interval_us
        self._tally.walks[self.kind.name] += 1
        proposal = self.strategy.find(self._views)
        found = proposal and self._price(proposal, now_us)
        if not found:
            self.drop(GONE, now_us)
            return
        if self._found_us is None:
            self._found_us = now_us
        # The members of an event move one after another, and in between their prices need not add up.
        confirmed_us = self._found_us + self._settings.confirm_ms * 1000
        if now_us < confirmed_us:
            self.due_us = confirmed_us
        elif self._trust(found, now_us):
            same = self.open is not None and _figures(self.open) == _figures(found)
            self._announce(found, now_us, "repeated" if same else "changed" if self.open else "opened")

    def _price(self, proposal: Proposal, now_us: int) -> Opportunity | None:
        """None unless every leg can be ordered and the thresholds are met."""
        views = [ladder.view for ladder in proposal.ladders]
        legs = [leg for ladder in proposal.ladders if (leg := ladder.leg(proposal.size))]
        ours = all(self._views.get(view.record.market) is view and tradable(view) for view in views)
        if len(legs) < len(views) or not ours:
            return None
        cost, fees = total(leg.cost for leg in legs), total(leg.fee for leg in legs)
        payout = proposal.payout * proposal.size
        profit = payout - cost - fees
        edge = round_down(profit / (cost + fees), MICRO)
        if profit < self._settings.min_profit or edge < self._settings.min_edge:
            return None
        record = views[0].record
        return Opportunity(
            type="opened",
            source=record.source,
            id=_new_id(self._key, now_us, legs),
            key=self._key,
            revision=1,
            strategy=self.kind.name,
            group=record.group,
            basket=record.basket.id if record.basket else None,
            exhaustive=proposal.exhaustive,
            legs=legs,
            size=spell(proposal.size),
            cost=spell(cost),
            fees=spell(fees),
            payout=spell(payout),
            profit=spell(profit),
            edge=spell(edge),
            event_ms=max(view.event_ms for view in views),
            recv_us=self._recv_us,
            opened_us=now_us,
            sent_us=now_us,
            expires_us=now_us,
        )

    def _trust(self, found: Opportunity, now_us: int) -> bool:
        """A live book has passed every check so far. That is enough, unless the strategy needs it verified."""
        views = [self._views[leg.market] for leg in found.legs]
        unverified = [view for view in views if self.kind.needs_hash and not view.verifies()]
        if not unverified and not any(map(crossed, views)):
            self._doubted_us, self._counted_bad = None, False
            return True
        if self._doubted_us is None:
            self._doubted_us = now_us
        waited = now_us >= self._doubted_us + self._settings.unverified_ms * 1000
        if waited and self.open:
            self.drop(UNVERIFIED, now_us)
        if not self._counted_bad:
            self._counted_bad = True
            self._tally.bad_books[self.kind.name] += 1
        self.due_us = max(self._rested_us, now_us + self._repeat_us) if waited else self._rested_us
        return False

    def _announce(self, found: Opportunity, now_us: int, news: str) -> None:
        if last := self.open:
            revision = last.revision + (news == "changed")
            found = replace(
                found, type="changed", id=last.id, group=last.group, opened_us=last.opened_us, revision=revision
            )
        self.open = replace(found, sent_us=now_us, expires_us=now_us + self._settings.ttl_ms * 1000)
        if last and news == "repeated" and now_us < last.sent_us + self._repeat_us:
            self.open = replace(found, sent_us=last.sent_us, expires_us=last.expires_us)
        else:
            self._send(self.open, news)
        self.due_us = self.open.sent_us + self._repeat_us
        self._rested_us = now_us + self._interval_us * math.ceil(len(found.legs) / LEGS_PER_INTERVAL)

    def _send(self, message: Opportunity, news: str) -> None:
        self._tally.messages[self.kind.name, news] += 1
        self._emit(message)


def _figures(found: Opportunity) -> object:
    return found.payout, [(leg.token, leg.limit_price, leg.levels, leg.fee) for leg in found.legs]


def _new_id(key: str, now_us: int, legs: list[Leg]) -> str:
    """Nothing random goes in, so a replay gives the same ids each time."""
    text = f"{key} {now_us} {[(leg.token, leg.seq) for leg in legs]}"
    return hashlib.sha256(text.encode()).hexdigest()[:20]
