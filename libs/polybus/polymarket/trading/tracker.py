"""Follows each order at the venue, without I/O or a clock. Nothing here ever posts an order a second time.

An order ends when the venue says so and its fills are known. Failing that, it is cancelled by its hash, and ends when
two reads no longer list it. The venue's events come in any order, so an order that ends unfilled stays reserved until a
later read has shown all its fills. One that the venue never showed stays reserved for as long as it could still arrive.
"""

from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from itertools import islice
from typing import Final

from msgspec.structs import replace

from polybus.book.money import MICRO, ZERO, exact, plain, total
from polybus.exchange.executor import (
    Balances,
    FillReport,
    InheritedOrder,
    OutsidePurchase,
    Placement,
    Refusal,
    Released,
    Reporter,
    Signed,
    StateChanged,
    WatchEnded,
)
from polybus.polymarket.trading.availability import Availability
from polybus.polymarket.trading.cancels import CancelQueue
from polybus.polymarket.trading.messages import (
    Accepted,
    AccountSnapshot,
    Cancel,
    Failed,
    Read,
    Unreadable,
    UserEvent,
    UserTrade,
    VenueOrder,
    VenueRequest,
)
from polybus.polymarket.trading.refusals import NO_LIQUIDITY, NOT_ENOUGH_BALANCE
from polybus.polymarket.trading.tracked import TOLERANCE, Ending, Phase, TrackedFill, TrackedOrder
from polybus.runtime.config.live import LiveSettings
from polybus.wire.accounts import FillStatus, Order

BETWEEN_READS_SECS: Final = 0.25
RETRY_SECS: Final = 0.5
READ_LAG_SECS: Final = 1
"""How long a new order may take to show in a read, and so the time between the two reads that end one."""
FILL_LAG_SECS: Final = 0.3
"""How long after an order's end its last trade may take to show in a read."""
OVERLAP_SECS: Final = 120
"""A periodic read of trades goes this far behind the last, for the venue's clock and its delays."""
SHORT_OVERLAP_SECS: Final = 15
WATCH_SECS: Final = 300
"""How long an ended order is followed after its last change."""
DOUBT_SECS: Final = 3600
"""The same for an order that the venue never showed, and how long a fill that has failed can still be confirmed."""
FILLS_WAIT_SECS: Final = 10
"""An order is `unknown` once the venue has counted fills for this long without showing them."""
MAX_LOOK_UPS: Final = 500
MAX_REFRESHED: Final = 1000
MOST_FEE: Final = Decimal("0.025")
"""For a share."""
_RANKS: Final[dict[FillStatus, int]] = {"matched": 0, "failed": 1, "failed_for_good": 2, "confirmed": 3}
"""A report never takes a fill back to a status of lower rank, so their order does not matter."""
_NO_ID: Final = ""


class OrderTracker:
    """Times are seconds since the epoch. Carry out what `due` returns, and pass each result back."""

    def __init__(self, settings: LiveSettings, report: Reporter, wallet: str, now: float) -> None:
        self.availability = Availability(settings.reconcile_secs, now)
        self._settings, self._report, self._wallet = settings, report, wallet.lower()
        self._cancels = CancelQueue(now)
        self._all: dict[str, TrackedOrder] = {}  # by the venue's id
        self._reserved: dict[str, TrackedOrder] = {}  # by `Order.id`
        self._outside: dict[str, float] = {}  # other people's trades with the wallet, and when each was matched
        self._refreshed: set[str] = set()  # tokens whose cached balance at the venue includes all our purchases
        self._tokens: Sequence[str] = ()
        self._trades_read_to = self._trades_checked_to = now  # by any read, and by a periodic one
        self._periodic_at = self._not_before = now
        self._check_at: float | None = None
        self._is_reading = False
        self.cash: Decimal | None = None
        """The wallet's, as it was last read."""

    # The engine's side

    def refusal(self, orders: Sequence[Order], now: float) -> str | None:
        if self._cancels.is_held_up(now):
            return self.availability.refusal(orders, now) or "cancels are waiting, and go first"
        return self.availability.refusal(orders, now)

    def needs_refresh(self, order: Order) -> bool:
        """Whether the venue's cached balance must be refreshed first, since it would refuse to sell shares it lacks."""
        return order.side == "SELL" and order.token not in self._refreshed

    def refreshed(self, token: str) -> None:
        if len(self._refreshed) >= MAX_REFRESHED:
            self._refreshed.clear()
        self._refreshed.add(token)

    def submit(self, batch: Sequence[Placement], now: float) -> None:
        """They are about to be posted."""
        self.availability.order_limit.take(now, len(batch))
        for order, record, signed in batch:
            assert signed
            tracked = TrackedOrder(order, record.fee, signed.venue_id, Phase.POSTING, now, record.taker_delay_ms / 1000)
            tracked.may_arrive_until = now + self._settings.late_order_secs
            self._all[tracked.venue_id] = self._reserved[order.id] = tracked

    def cancel(self, orders: Sequence[Order]) -> None:
        """The cancel of an order that is being posted waits for the reply, or it could arrive first."""
        for order in orders:
            if (tracked := self._reserved.get(order.id)) and tracked.is_open and not tracked.cancel_wanted:
                tracked.cancel_wanted = True
                if tracked.phase is not Phase.POSTING:
                    self._cancels.add_unless_under_way(tracked.venue_id)

    def adopt(self, orders: Sequence[InheritedOrder], now: float) -> None:
        for inherited in orders:
            order = inherited.order
            if order.venue_id is not None:
                self._adopt(inherited, order.venue_id, now)
            elif order.is_open:
                self._report(StateChanged(order.id, "rejected", "timed_out", "the trader stopped before it was signed"))
        self._periodic_at = now

    def settle(self, order: Order, now: float) -> None:
        """End an order on an operator's word. It stays reserved if it could still arrive."""
        if (tracked := self._reserved.get(order.id)) and tracked.is_open:
            tracked.unread.clear()
            tracked.counted = tracked.matched
            self._end(tracked, Ending(self._ending_by_absence(tracked, now).state, "settled by an operator"), now)

    def read_wallet(self, tokens: Sequence[str], at_once: bool, now: float) -> None:
        self._tokens = tokens
        if at_once:
            self._periodic_at = min(self._periodic_at, max(now, self._trades_checked_to + READ_LAG_SECS))

    # Requests and their results

    def due(self, now: float) -> list[VenueRequest]:
        requests: list[VenueRequest] = [*self._cancels.due(now), *self.availability.due(now)]
        is_check_due = self._check_at is not None and now >= self._check_at
        if not self._is_reading and now >= self._not_before and (now >= self._periodic_at or is_check_due):
            self._is_reading = True
            requests.append(self._plan_read(now))
        return requests

    def withheld(self, venue_id: str, refusal: Refusal, now: float) -> None:
        """The order never left."""
        self._end(self._all[venue_id], Ending("rejected", *refusal), now, is_certain=True)

    @exact
    def posted(self, venue_id: str, reply: Accepted | Failed, now: float) -> None:
        tracked = self._all.get(venue_id)
        if isinstance(reply, Failed):
            self.availability.obey(reply, now)
        if tracked is None or not tracked.is_open:
            return
        if isinstance(reply, Failed) and reply.code == NOT_ENOUGH_BALANCE:
            self._refreshed.discard(tracked.order.token)
        if isinstance(reply, Accepted):
            self._accepted(tracked, reply, now)
        elif reply.code and tracked.may_arrive_until is not None:
            self._end(tracked, _refused(tracked.order, reply.code, reply.text), now, is_certain=True)
        elif reply.code == NO_LIQUIDITY:
            self._venue_ended(tracked, _refused(tracked.order, reply.code, reply.text), now)
        elif tracked.phase is Phase.POSTING:
            self._lose(tracked, reply.text)

    @exact
    def cancelled(self, request: Cancel, reply: Mapping[str, bool] | Failed, now: float) -> None:
        """`reply` says of each id that the venue answered for whether it cancelled that order."""
        if isinstance(reply, Failed):
            self.availability.obey(reply, now)
            failure, answers = reply, dict[str, bool]()
        else:
            failure, answers = Failed("left out of the reply"), dict(reply)
        self._cancels.answered(request, None if answers.keys() >= {*request.ids} else failure, now)
        for tracked in filter(None, map(self._all.get, request.ids)):
            if tracked.venue_id not in answers:
                if tracked.is_open or tracked.cancel_wanted:
                    self._cancels.add(tracked.venue_id)
            elif answers[tracked.venue_id]:
                self._venue_ended(tracked, Ending("cancelled"), now)
            elif tracked.is_open and tracked.phase is not Phase.ENDING and tracked.absences is None:
                tracked.absences = 0
                self._check(tracked, now + (READ_LAG_SECS if tracked.phase is Phase.RESTING else self._delay(tracked)))

    @exact
    def read(self, request: Read, reply: AccountSnapshot | Failed, now: float) -> None:
        self._is_reading, self._not_before = False, now + BETWEEN_READS_SECS
        if isinstance(reply, Failed):
            self.availability.obey(reply, now)
            self._not_before = now + min(reply.retry_after or RETRY_SECS, 60)
            self._periodic_at = self._periodic_at if request.tokens is None else now
            return
        for tracked in self._reserved.values():
            if tracked.unread.get(_NO_ID, now) >= request.trades_after:
                tracked.unread.pop(_NO_ID, None)
        for trade in reply.trades:
            self._hear_trade(trade, now)
        self._trades_read_to = request.started
        listed = {shown.id for shown in reply.orders}
        for shown in reply.orders:
            self._listed(shown, request.started, now)
        self._move_on(request, listed, now)
        if request.tokens is not None:
            self._finish_periodic(request, reply, now)
        waits = (each.check_at for each in self._reserved.values() if each.check_at is not None)
        self._check_at = min(waits, default=None)

    # The user channel

    def channel(self, connected: bool, now: float) -> None:
        self.availability.connected_at, self._periodic_at = now if connected else None, now

    @exact
    def event(self, event: UserEvent, now: float) -> None:
        if isinstance(event, VenueOrder):
            if tracked := self._all.get(event.id):
                self._hear_order(tracked, event, now)
            return
        self._hear_trade(event, now)
        if isinstance(event, Unreadable):
            self.read_wallet(self._tokens, True, now)

    # Reads

    def _plan_read(self, now: float) -> Read:
        """A read for a few orders leaves out what they do not need, since it can come several times a second."""
        is_periodic = now >= self._periodic_at
        due = [each for each in self._reserved.values() if each.check_at is not None and each.check_at <= now]
        since = [after for each in self._reserved.values() for after in each.unread.values()]
        if is_periodic:
            self._periodic_at = now + self._settings.reconcile_secs
            fills = (fill for each in self._all.values() for fill in each.fills.values())
            since += [fill.listed_after for fill in fills if fill.report.status in ("matched", "failed")]
            since.append(self._trades_checked_to - OVERLAP_SECS)
        else:
            since.append(self._trades_read_to - SHORT_OVERLAP_SECS)
        expected = None
        if is_periodic or any(each.is_open or each.may_arrive_until is not None for each in due):
            resting = (each for each in self._reserved.values() if _should_be_listed(each, now))
            expected = [each.venue_id for each in islice(resting, MAX_LOOK_UPS)]
        return Read(now, int(min(since)), expected, self._tokens if is_periodic else None)

    def _listed(self, shown: VenueOrder, started: float, now: float) -> None:
        if (tracked := self._all.get(shown.id)) is None:
            return
        if tracked.is_open or shown.status != "live" or tracked.may_arrive_until is not None:
            self._hear_order(tracked, shown, now)
        elif started > tracked.changed_at + READ_LAG_SECS:
            self._cancel_again(tracked, now)
        is_still_there = tracked.is_open and shown.status in ("live", "delayed", None)
        if is_still_there and tracked.absences is not None and _is_due(tracked, started):
            tracked.absences = tracked.check_at = None
            self._cancels.add_unless_under_way(tracked.venue_id)

    def _move_on(self, request: Read, listed: set[str], now: float) -> None:
        """Take each order's next step that waited for this read."""
        released, expected = [], set(request.expected or ())
        for tracked in list(self._reserved.values()):
            is_due = _is_due(tracked, request.started)
            is_absent = request.expected is not None and tracked.venue_id not in listed
            if tracked.phase is Phase.ENDED:
                may_rest_unseen = tracked.may_arrive_until is not None and not is_absent
                if is_due and tracked.knows_all_fills and not may_rest_unseen:
                    released.append(self._release(tracked))
                elif is_due:
                    self._check(tracked, now + READ_LAG_SECS)
            elif tracked.phase is Phase.ENDING:
                if is_due:
                    self._await_fills(tracked, now)
            elif is_absent and tracked.absences is not None:
                if is_due:
                    self._count_absence(tracked, now)
            elif is_absent and tracked.venue_id in expected:  # absence proves nothing until a cancel is answered
                tracked.check_at = None
                self._cancels.add_unless_under_way(tracked.venue_id)
            elif is_due and request.expected is not None:
                waits = tracked.phase is Phase.MATCHING or not tracked.knows_all_fills
                tracked.check_at = now + READ_LAG_SECS if waits else None
        if released:
            self._report(Released(released))

    def _count_absence(self, tracked: TrackedOrder, now: float) -> None:
        tracked.absences = (tracked.absences or 0) + 1
        self._check(tracked, now + READ_LAG_SECS)
        if tracked.absences >= 2:
            ending = self._ending_by_absence(tracked, now)
            if tracked.knows_all_fills:
                self._end(tracked, ending, now)
            else:
                self._venue_ended(tracked, ending, now)

    def _await_fills(self, tracked: TrackedOrder, now: float) -> None:
        assert tracked.ending
        if tracked.knows_all_fills:
            return self._end(tracked, tracked.ending, now)
        self._check(tracked, now + READ_LAG_SECS)
        if now > tracked.changed_at + FILLS_WAIT_SECS:
            detail = f"the venue has matched more than the {tracked.matched:f} shares whose trades can be read"
            self._report(StateChanged(tracked.order.id, "unknown", "fills_missing", detail))
        return None

    def _finish_periodic(self, request: Read, reply: AccountSnapshot, now: float) -> None:
        self._trades_checked_to = self.availability.reconciled_at = request.started
        if self.availability.connected_at is None:
            self._periodic_at = min(self._periodic_at, now + READ_LAG_SECS)
        self._end_watches(request.started)
        self._outside = {name: at for name, at in self._outside.items() if at > now - WATCH_SECS}
        self.cash = self.cash if reply.cash is None else plain(reply.cash)
        could_be_any = any(isinstance(each, Unreadable) and not each.order_ids for each in reply.trades)
        in_doubt = [name for name, each in self._reserved.items() if could_be_any or not each.knows_all_fills]
        self._report(Balances(int((now - request.started) * 1e6), reply.cash, reply.shares, in_doubt))

    def _end_watches(self, started: float) -> None:
        ended = []
        for tracked in list(self._all.values()):
            for fill in tracked.fills.values():
                if fill.report.status == "failed" and started > fill.changed_at + DOUBT_SECS:
                    fill.report = replace(fill.report, status="failed_for_good")
                    self._report(fill.report)
            secs = WATCH_SECS if tracked.may_arrive_until is None else DOUBT_SECS
            is_settled = not any(fill.report.status in ("matched", "failed") for fill in tracked.fills.values())
            if tracked.phase is Phase.RELEASED and is_settled and started > tracked.changed_at + secs:
                ended.append(self._all.pop(tracked.venue_id).order.id)
        if ended:
            self._report(WatchEnded(ended))

    def _check(self, tracked: TrackedOrder, at: float) -> None:
        tracked.check_at = at
        self._check_at = at if self._check_at is None else min(self._check_at, at)

    # One order's life

    def _adopt(self, inherited: InheritedOrder, venue_id: str, now: float) -> None:
        order, record = inherited.order, inherited.record
        created_at, updated_at = order.created_us / 1e6, order.updated_us / 1e6
        phase = Phase.RESTING if order.is_open else Phase.ENDED if inherited.is_reserved else Phase.RELEASED
        tracked = self._all[venue_id] = TrackedOrder(order, inherited.fee, venue_id, phase, min(updated_at, now))
        tracked.taker_delay_secs = record.taker_delay_ms / 1000 if record else 0
        for row in inherited.fills:
            price = row.notional / row.size
            fill = FillReport(order.id, row.id, row.status, price, row.size, row.fee, row.maker, row.venue_trade_id)
            tracked.fills[row.id] = TrackedFill(fill, tracked.changed_at, created_at - OVERLAP_SECS)
        if order.state in ("sent", "unknown", "rejected") and not inherited.fills:
            # The earlier leader may have been paused, and may send it only now.
            tracked.may_arrive_until = now + self._settings.late_order_secs
        if phase is not Phase.RELEASED:
            self._reserved[order.id] = tracked
        if order.state in ("sent", "unknown"):
            self._lose(tracked, "the trader stopped while it was being sent")
        elif phase is Phase.ENDED:
            self._check(tracked, tracked.may_arrive_until or now)
        self._trades_checked_to = self._trades_read_to = min(self._trades_checked_to, created_at)

    def _accepted(self, tracked: TrackedOrder, reply: Accepted, now: float) -> None:
        order = tracked.order
        if reply.venue_id and reply.venue_id != tracked.venue_id:
            self._rename(tracked, reply.venue_id, now)
        shares = reply.taking if order.side == "BUY" else reply.making
        if reply.status == "matched":
            tracked.counted = max(tracked.counted, shares or MICRO)
        tracked.may_arrive_until = None
        if tracked.cancel_wanted and tracked.phase is Phase.POSTING:
            self._cancels.add(tracked.venue_id)
        if reply.status in ("cancelled", "expired") or (reply.status == "matched" and tracked.is_immediate):
            shown = VenueOrder(tracked.venue_id, reply.status, shares, reply.status)
            self._hear_order(tracked, shown, now)
        elif reply.status == "live" or (reply.status == "matched" and shares and shares < order.size - TOLERANCE):
            self._rests(tracked, now)
        else:
            self._matching(tracked, now + (self._delay(tracked) if reply.status == "delayed" else READ_LAG_SECS))
        self._progress(tracked, now)

    def _rename(self, tracked: TrackedOrder, venue_id: str, now: float) -> None:
        self.availability.wrong_hash = f"the venue calls order {tracked.order.id} {venue_id}, which is not its hash"
        self._all[venue_id] = self._all.pop(tracked.venue_id)
        tracked.venue_id, self._periodic_at = venue_id, now
        self._report(Signed(tracked.order.id, venue_id, ""))

    def _hear_order(self, tracked: TrackedOrder, shown: VenueOrder, now: float) -> None:
        was_never_shown, tracked.may_arrive_until = tracked.may_arrive_until is not None, None
        tracked.counted = max(tracked.counted, shown.size_matched or ZERO)
        # Without the venue's count, only a read can show that no fill is missing.
        if is_uncounted := shown.status == "matched" and not shown.size_matched:
            tracked.counted = max(tracked.counted, MICRO)
        if shown.status in ("matched", "cancelled", "expired"):
            self._venue_ended(tracked, _ending_of(tracked, shown), now, needs_read=is_uncounted)
        elif not tracked.is_open:
            if was_never_shown:
                self._cancel_again(tracked, now)
        elif shown.status == "live":
            self._rests(tracked, now)
        self._progress(tracked, now)

    def _matching(self, tracked: TrackedOrder, check_at: float) -> None:
        if tracked.phase is Phase.POSTING:
            tracked.phase = Phase.MATCHING
            self._check(tracked, check_at)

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

    def _lose(self, tracked: TrackedOrder, detail: str) -> None:
        tracked.phase, tracked.cancel_wanted = Phase.LOST, True
        self._cancels.add_unless_under_way(tracked.venue_id)
        self._report(StateChanged(tracked.order.id, "unknown", "no_reply", detail))

    def _cancel_again(self, tracked: TrackedOrder, now: float) -> None:
        """It has ended for us, and is at the venue nonetheless."""
        tracked.cancel_wanted = True
        self._cancels.add_unless_under_way(tracked.venue_id)
        self._reserve_again(tracked, now)
        # Only a read that no longer lists it can release it.
        tracked.may_arrive_until = now
        self._check(tracked, now + self._delay(tracked))

    def _reserve_again(self, tracked: TrackedOrder, now: float) -> None:
        tracked.changed_at = now
        if tracked.phase is Phase.RELEASED:
            tracked.phase, self._reserved[tracked.order.id] = Phase.ENDED, tracked
            self._report(StateChanged(tracked.order.id, "cancelled", may_fill=True))

    def _venue_ended(self, tracked: TrackedOrder, ending: Ending, now: float, *, needs_read: bool = False) -> None:
        if not tracked.is_open:
            tracked.may_arrive_until, tracked.cancel_wanted = None, False
            if tracked.phase is Phase.ENDED:
                self._check(tracked, now + FILL_LAG_SECS)
            return
        tracked.may_arrive_until = None
        self._cancels.discard(tracked.venue_id)
        if tracked.phase is not Phase.ENDING:
            tracked.phase, tracked.ending, tracked.changed_at = Phase.ENDING, ending, now
            self._check(tracked, now + FILL_LAG_SECS)
        if tracked.knows_all_fills and not needs_read:
            self._end(tracked, tracked.ending or ending, now)

    def _progress(self, tracked: TrackedOrder, now: float) -> None:
        """After news of the order or of its fills."""
        if tracked.phase is Phase.RELEASED and tracked.knows_all_fills:
            return
        is_used_up = tracked.unfilled <= (TOLERANCE if tracked.is_immediate and tracked.order.amount else 0)
        if tracked.is_open and tracked.fills and is_used_up and not tracked.unread:
            self._end(tracked, Ending("filled"), now)
        elif tracked.phase is Phase.ENDING and tracked.ending and tracked.counted > MICRO and tracked.knows_all_fills:
            self._end(tracked, tracked.ending, now)
        elif not tracked.knows_all_fills:
            if tracked.phase is Phase.RELEASED:
                self._reserve_again(tracked, now)
            if tracked.check_at is None:
                self._check(tracked, now + READ_LAG_SECS)

    def _ending_by_absence(self, tracked: TrackedOrder, now: float) -> Ending:
        order = tracked.order
        if tracked.may_arrive_until is not None:
            return Ending("rejected", "not_placed", "the venue has no record of it")
        if order.expires_ms and now >= order.expires_ms / 1000 - 60:
            return Ending("expired")
        if tracked.is_immediate:
            return Ending("cancelled", NO_LIQUIDITY)
        return Ending("cancelled") if tracked.cancel_wanted else Ending("cancelled", "venue_cancelled")

    def _end(self, tracked: TrackedOrder, ending: Ending, now: float, *, is_certain: bool = False) -> None:
        """`is_certain` is for an order that the venue has refused, or never got."""
        if tracked.fills and tracked.unfilled <= TOLERANCE:
            ending, is_certain = Ending("filled"), True
        tracked.phase, tracked.changed_at, tracked.absences = Phase.ENDED, now, None
        if is_certain:
            tracked.may_arrive_until = None
            self._release(tracked)
        else:
            self._check(tracked, max(now + FILL_LAG_SECS, tracked.may_arrive_until or now))
        if tracked.may_arrive_until is None:
            tracked.cancel_wanted = False
            self._cancels.discard(tracked.venue_id)
        self._report(StateChanged(tracked.order.id, *ending, may_fill=not is_certain))

    def _release(self, tracked: TrackedOrder) -> str:
        tracked.phase, tracked.check_at = Phase.RELEASED, None
        del self._reserved[tracked.order.id]
        return tracked.order.id

    def _delay(self, tracked: TrackedOrder) -> float:
        return max(self._settings.unknown_wait_secs, tracked.taker_delay_secs + READ_LAG_SECS)

    # Fills

    def _hear_trade(self, trade: UserTrade | Unreadable, now: float) -> None:
        if isinstance(trade, Unreadable):
            for tracked in self._ours(trade.order_ids):
                if tracked.phase is not Phase.RELEASED:
                    tracked.unread.setdefault(_NO_ID, self._trades_read_to - SHORT_OVERLAP_SECS)
                    self._progress(tracked, now)
            return
        ours = self._ours([trade.taker_order_id, *(part.order_id for part in trade.makers)])
        if not ours:  # a later report of a known trade may leave the orders' ids out
            unsettled = (each for each in self._all.values() if _has_trade(each, trade.id))
            ours = list(unsettled) if not (trade.taker_order_id and trade.makers) else []
        for tracked in ours:
            self._book(tracked, trade, now)
        for tracked in ours:
            self._progress(tracked, now)
        if not ours:
            self._note_outside(trade, now)

    def _ours(self, venue_ids: Iterable[str | None]) -> list[TrackedOrder]:
        return [self._all[name] for name in dict.fromkeys(venue_ids) if name is not None and name in self._all]

    def _book(self, tracked: TrackedOrder, trade: UserTrade, now: float) -> None:
        was_never_shown, tracked.may_arrive_until = tracked.may_arrive_until is not None, None
        listed_after = min(self._trades_checked_to, tracked.order.created_us / 1e6) - OVERLAP_SECS
        if trade.matched_at and trade.matched_at <= now + OVERLAP_SECS:
            listed_after = max(listed_after, trade.matched_at - 1)
        fills, is_complete = (
            tracked.fills_in(trade, trade.status) if trade.status else ([], _has_trade(tracked, trade.id))
        )
        if is_complete:
            tracked.unread.pop(trade.id, None)
        else:
            tracked.unread.setdefault(trade.id, listed_after)
        for fill in fills:
            known, status = tracked.fills.get(fill.id), trade.status or fill.status
            if known is None or _RANKS[status] > _RANKS[known.report.status]:
                report = replace(fill, status=status, transaction=trade.transaction)
                tracked.fills[fill.id] = TrackedFill(report, now, known.listed_after if known else listed_after)
                if not tracked.is_open:
                    tracked.changed_at = now
                if status == "confirmed" and tracked.order.side == "BUY":
                    self._refreshed.discard(tracked.order.token)
                self._report(report)
        if was_never_shown and not tracked.is_open:
            if tracked.unfilled > TOLERANCE:
                self._cancel_again(tracked, now)
            elif tracked.phase is Phase.ENDED:
                self._check(tracked, now)

    def _note_outside(self, trade: UserTrade, now: float) -> None:
        """Only a recent trade is certain not to be one of ours that is no longer watched."""
        if trade.id in self._outside or trade.matched_at is None or trade.matched_at < now - WATCH_SECS / 2:
            return
        bought = [
            (part.size, part.price) for part in trade.makers if (part.address, part.side) == (self._wallet, "BUY")
        ]
        if trade.is_taker and trade.side == "BUY":
            bought.append((trade.size, trade.price and trade.price + MOST_FEE))
        if cost := total(size * price for size, price in bought if size and price):
            self._outside[trade.id] = trade.matched_at
            self._report(OutsidePurchase(cost))


def _is_due(tracked: TrackedOrder, started: float) -> bool:
    return tracked.check_at is not None and started >= tracked.check_at


def _should_be_listed(tracked: TrackedOrder, now: float) -> bool:
    """For an order whose cancel has been answered, or that is lost, only the list of open orders is asked."""
    if tracked.absences is not None or tracked.cancel_wanted:
        return False
    if tracked.phase is Phase.MATCHING:
        return _is_due(tracked, now)
    return tracked.phase is Phase.RESTING and now >= tracked.changed_at + READ_LAG_SECS


def _has_trade(tracked: TrackedOrder, trade_id: str) -> bool:
    return any(fill.report.venue_trade_id == trade_id for fill in tracked.fills.values())


def _refused(order: Order, code: str, text: str) -> Ending:
    if code == NOT_ENOUGH_BALANCE:
        code = "not_enough_cash" if order.side == "BUY" else "not_enough_shares"
    return Ending("cancelled" if code == NO_LIQUIDITY else "rejected", code, text)


def _ending_of(tracked: TrackedOrder, shown: VenueOrder) -> Ending:
    """Of an order that the venue has ended before it was filled."""
    if shown.status == "expired":
        return Ending("expired")
    if tracked.is_immediate:
        return Ending("cancelled", NO_LIQUIDITY)
    if shown.status == "matched":
        return Ending("cancelled", "self_trade")
    return Ending("cancelled") if tracked.cancel_wanted else Ending("cancelled", "venue_cancelled", shown.text or None)
