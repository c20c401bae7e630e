"""Takes each order through its phases at the venue, and reports the states that bots see.

An order ends when the venue says so and its fills are known. Failing that, it is cancelled by its hash, and ends when
two reads no longer list it. The venue's events come in any order, so an order that ends unfilled stays reserved until a
later read has shown all its fills. One that the venue never showed stays reserved for as long as it could still arrive.
"""

from typing import Final

from polybus.book.money import MICRO, ZERO
from polybus.exchange.executor import (
    FillReport,
    InheritedOrder,
    Reporter,
    StateChanged,
)
from polybus.polymarket.trading.cancels import CancelQueue
from polybus.polymarket.trading.messages import (
    Accepted,
    VenueOrder,
)
from polybus.polymarket.trading.refusals import NO_LIQUIDITY
from polybus.polymarket.trading.tracked import TOLERANCE, Ending, Phase, TrackedFill, TrackedOrder
from polybus.runtime.config.live import LiveSettings

READ_LAG_SECS: Final = 1
"""How long a new order may take to show in a read, and so the time between the two reads that end one."""
FILL_LAG_SECS: Final = 0.3
"""How long after an order's end its last trade may take to show in a read."""
OVERLAP_SECS: Final = 120
"""A periodic read of trades goes this far behind the last, for the venue's clock and its delays."""
FILLS_WAIT_SECS: Final = 10
"""An order is `unknown` once the venue has counted fills for this long without showing them."""


class OrderLifecycles:
    def __init__(self, settings: LiveSettings, report: Reporter, cancels: CancelQueue) -> None:
        self._settings, self._report, self._cancels = settings, report, cancels
        self.by_venue_id: dict[str, TrackedOrder] = {}
        self.reserved: dict[str, TrackedOrder] = {}
        """By `Order.id`."""
        self.check_at: float | None = None
        """When the first of them needs a read."""

    def adopt(self, inherited: InheritedOrder, venue_id: str, now: float) -> None:
        order, record = inherited.order, inherited.record
        created_at, updated_at = order.created_us / 1e6, order.updated_us / 1e6
        phase = Phase.RESTING if order.is_open else Phase.ENDED if inherited.is_reserved else Phase.RELEASED
        tracked = self.by_venue_id[venue_id] = TrackedOrder(order, inherited.fee, venue_id, phase, min(updated_at, now))
        tracked.taker_delay_secs = record.taker_delay_ms / 1000 if record else 0
        for row in inherited.fills:
            price = row.notional / row.size
            fill = FillReport(order.id, row.id, row.status, price, row.size, row.fee, row.maker, row.venue_trade_id)
            tracked.fills[row.id] = TrackedFill(fill, tracked.changed_at, created_at - OVERLAP_SECS)
        if order.state in ("sent", "unknown", "rejected") and not inherited.fills:
            # The earlier leader may have been paused, and may send it only now.
            tracked.may_arrive_until = now + self._settings.late_order_secs
        if phase is not Phase.RELEASED:
            self.reserved[order.id] = tracked
        if order.state in ("sent", "unknown"):
            self.lose(tracked, "the trader stopped while it was being sent")
        elif phase is Phase.ENDED:
            self.check(tracked, tracked.may_arrive_until or now)

    def accepted(self, tracked: TrackedOrder, reply: Accepted, now: float) -> None:
        order = tracked.order
        shares = reply.taking if order.side == "BUY" else reply.making
        if reply.status == "matched":
            tracked.counted = max(tracked.counted, shares or MICRO)
        tracked.may_arrive_until = None
        if tracked.cancel_wanted and tracked.phase is Phase.POSTING:
            self._cancels.add(tracked.venue_id)
        if reply.status in ("cancelled", "expired") or (reply.status == "matched" and tracked.is_immediate):
            shown = VenueOrder(tracked.venue_id, reply.status, shares, reply.status)
            self.hear_order(tracked, shown, now)
        elif reply.status == "live" or (reply.status == "matched" and shares and shares < order.size - TOLERANCE):
            self._rests(tracked, now)
        else:
            self._matching(tracked, now + (self.delay(tracked) if reply.status == "delayed" else READ_LAG_SECS))
        self.progress(tracked, now)

    def hear_order(self, tracked: TrackedOrder, shown: VenueOrder, now: float) -> None:
        was_never_shown, tracked.may_arrive_until = tracked.may_arrive_until is not None, None
        tracked.counted = max(tracked.counted, shown.size_matched or ZERO)
        # Without the venue's count, only a read can show that no fill is missing.
        if is_uncounted := shown.status == "matched" and not shown.size_matched:
            tracked.counted = max(tracked.counted, MICRO)
        if shown.status in ("matched", "cancelled", "expired"):
            self.venue_ended(tracked, _ending_of(tracked, shown), now, needs_read=is_uncounted)
        elif not tracked.is_open:
            if was_never_shown:
                self.cancel_again(tracked, now)
        elif shown.status == "live":
            self._rests(tracked, now)
        self.progress(tracked, now)

    def _matching(self, tracked: TrackedOrder, check_at: float) -> None:
        if tracked.phase is Phase.POSTING:
            tracked.phase = Phase.MATCHING
            self.check(tracked, check_at)

    def _rests(self, tracked: TrackedOrder, now: float) -> None:
        if tracked.is_immediate:
            return self._matching(tracked, now + READ_LAG_SECS)
        if tracked.phase in (Phase.POSTING, Phase.MATCHING, Phase.LOST):
            tracked.phase, tracked.changed_at = Phase.RESTING, now
            tracked.check_at = tracked.absences = None
            if tracked.cancel_wanted:  # an earlier cancel may have come too soon
                self._cancels.add(tracked.venue_id)
            self._report(StateChanged(tracked.order.id, "open"))
        return None

    def lose(self, tracked: TrackedOrder, detail: str) -> None:
        tracked.phase, tracked.cancel_wanted = Phase.LOST, True
        self._cancels.add_unless_under_way(tracked.venue_id)
        self._report(StateChanged(tracked.order.id, "unknown", "no_reply", detail))

    def cancel_again(self, tracked: TrackedOrder, now: float) -> None:
        """It has ended for us, and is at the venue nonetheless."""
        tracked.cancel_wanted = True
        self._cancels.add_unless_under_way(tracked.venue_id)
        self._reserve_again(tracked, now)
        # Only a read that no longer lists it can release it.
        tracked.may_arrive_until = now
        self.check(tracked, now + self.delay(tracked))

    def _reserve_again(self, tracked: TrackedOrder, now: float) -> None:
        tracked.changed_at = now
        if tracked.phase is Phase.RELEASED:
            tracked.phase, self.reserved[tracked.order.id] = Phase.ENDED, tracked
            self._report(StateChanged(tracked.order.id, "cancelled", may_fill=True))

    def venue_ended(self, tracked: TrackedOrder, ending: Ending, now: float, *, needs_read: bool = False) -> None:
        if not tracked.is_open:
            tracked.may_arrive_until, tracked.cancel_wanted = None, False
            if tracked.phase is Phase.ENDED:
                self.check(tracked, now + FILL_LAG_SECS)
            return
        tracked.may_arrive_until = None
        self._cancels.discard(tracked.venue_id)
        if tracked.phase is not Phase.ENDING:
            tracked.phase, tracked.ending, tracked.changed_at = Phase.ENDING, ending, now
            self.check(tracked, now + FILL_LAG_SECS)
        if tracked.knows_all_fills and not needs_read:
            self.end(tracked, tracked.ending or ending, now)

    def progress(self, tracked: TrackedOrder, now: float) -> None:
        """After news of the order or of its fills."""
        if tracked.phase is Phase.RELEASED and tracked.knows_all_fills:
            return
        is_used_up = tracked.unfilled <= (TOLERANCE if tracked.is_immediate and tracked.order.amount else 0)
        if tracked.is_open and tracked.fills and is_used_up and not tracked.unread:
            self.end(tracked, Ending("filled"), now)
        elif tracked.phase is Phase.ENDING and tracked.ending and tracked.counted > MICRO and tracked.knows_all_fills:
            self.end(tracked, tracked.ending, now)
        elif not tracked.knows_all_fills:
            if tracked.phase is Phase.RELEASED:
                self._reserve_again(tracked, now)
            if tracked.check_at is None:
                self.check(tracked, now + READ_LAG_SECS)

    def ending_by_absence(self, tracked: TrackedOrder, now: float) -> Ending:
        order = tracked.order
        if tracked.may_arrive_until is not None:
            return Ending("rejected", "not_placed", "the venue has no record of it")
        if order.expires_ms and now >= order.expires_ms / 1000 - 60:
            return Ending("expired")
        if tracked.is_immediate:
            return Ending("cancelled", NO_LIQUIDITY)
        return Ending("cancelled") if tracked.cancel_wanted else Ending("cancelled", "venue_cancelled")

    def end(self, tracked: TrackedOrder, ending: Ending, now: float, *, is_certain: bool = False) -> None:
        """`is_certain` is for an order that the venue has refused, or never got."""
        if tracked.fills and tracked.unfilled <= TOLERANCE:
            ending, is_certain = Ending("filled"), True
        tracked.phase, tracked.changed_at, tracked.absences = Phase.ENDED, now, None
        if is_certain:
            tracked.may_arrive_until = None
            self.release(tracked)
        else:
            self.check(tracked, max(now + FILL_LAG_SECS, tracked.may_arrive_until or now))
        if tracked.may_arrive_until is None:
            tracked.cancel_wanted = False
            self._cancels.discard(tracked.venue_id)
        self._report(StateChanged(tracked.order.id, *ending, may_fill=not is_certain))

    def release(self, tracked: TrackedOrder) -> str:
        tracked.phase, tracked.check_at = Phase.RELEASED, None
        del self.reserved[tracked.order.id]
        return tracked.order.id

    def delay(self, tracked: TrackedOrder) -> float:
        return max(self._settings.unknown_wait_secs, tracked.taker_delay_secs + READ_LAG_SECS)

    def count_absence(self, tracked: TrackedOrder, now: float) -> None:
        tracked.absences = (tracked.absences or 0) + 1
        self.check(tracked, now + READ_LAG_SECS)
        if tracked.absences >= 2:
            ending = self.ending_by_absence(tracked, now)
            if tracked.knows_all_fills:
                self.end(tracked, ending, now)
            else:
                self.venue_ended(tracked, ending, now)

    def await_fills(self, tracked: TrackedOrder, now: float) -> None:
        assert tracked.ending
        if tracked.knows_all_fills:
            return self.end(tracked, tracked.ending, now)
        self.check(tracked, now + READ_LAG_SECS)
        if now > tracked.changed_at + FILLS_WAIT_SECS:
            detail = f"the venue has matched more than the {tracked.matched:f} shares whose trades can be read"
            self._report(StateChanged(tracked.order.id, "unknown", "fills_missing", detail))
        return None

    def check(self, tracked: TrackedOrder, at: float) -> None:
        tracked.check_at = at
        self.check_at = at if self.check_at is None else min(self.check_at, at)


def _ending_of(tracked: TrackedOrder, shown: VenueOrder) -> Ending:
    """Of an order that the venue has ended before it was filled."""
    if shown.status == "expired":
        return Ending("expired")
    if tracked.is_immediate:
        return Ending("cancelled", NO_LIQUIDITY)
    if shown.status == "matched":
        return Ending("cancelled", "self_trade")
    return Ending("cancelled") if tracked.cancel_wanted else Ending("cancelled", "venue_cancelled", shown.text or None)
