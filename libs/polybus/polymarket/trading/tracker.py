"""Decides what to ask the venue, and applies what it says, without I/O or a clock. It never posts an order twice."""

from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from itertools import islice
from typing import Final

from msgspec.structs import replace

from polybus.book.money import exact, plain, total
from polybus.exchange.executor import (
    Balances,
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
from polybus.polymarket.trading.lifecycle import OVERLAP_SECS, READ_LAG_SECS, OrderLifecycles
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
from polybus.wire.accounts import FILL_STATUS_RANKS, Order

BETWEEN_READS_SECS: Final = 0.25
RETRY_SECS: Final = 0.5
SHORT_OVERLAP_SECS: Final = 15
WATCH_SECS: Final = 300
"""How long an ended order is followed after its last change."""
DOUBT_SECS: Final = 3600
"""The same for an order that the venue never showed, and how long a fill that has failed can still be confirmed."""
MAX_LOOK_UPS: Final = 500
MAX_REFRESHED: Final = 1000
MOST_FEE: Final = Decimal("0.025")
"""For a share."""
_NO_ID: Final = ""


class OrderTracker:
    """Times are seconds since the epoch. Carry out what `due` returns, and pass each result back."""

    def __init__(self, settings: LiveSettings, report: Reporter, wallet: str, now: float) -> None:
        self.availability = Availability(settings.reconcile_secs, now)
        self._settings, self._report, self._wallet = settings, report, wallet.lower()
        self._cancels = CancelQueue(now)
        self._orders = OrderLifecycles(settings, report, self._cancels)
        self._outside: dict[str, float] = {}  # other people's trades with the wallet, and when each was matched
        self._refreshed: set[str] = set()  # tokens whose cached balance at the venue includes all our purchases
        self._tokens: Sequence[str] = ()
        self._trades_read_to = self._trades_checked_to = now  # by any read, and by a periodic one
        self._periodic_at = self._not_before = now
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
            self._orders.by_venue_id[tracked.venue_id] = self._orders.reserved[order.id] = tracked

    def cancel(self, orders: Sequence[Order]) -> None:
        """The cancel of an order that is being posted waits for the reply, or it could arrive first."""
        for order in orders:
            if (tracked := self._orders.reserved.get(order.id)) and tracked.is_open and not tracked.cancel_wanted:
                tracked.cancel_wanted = True
                if tracked.phase is not Phase.POSTING:
                    self._cancels.add_unless_under_way(tracked.venue_id)

    def adopt(self, orders: Sequence[InheritedOrder], now: float) -> None:
        for inherited in orders:
            order = inherited.order
            if order.venue_id is not None:
                self._orders.adopt(inherited, order.venue_id, now)
                self._trades_checked_to = self._trades_read_to = min(self._trades_checked_to, order.created_us / 1e6)
            elif order.is_open:
                self._report(StateChanged(order.id, "rejected", "timed_out", "the trader stopped before it was signed"))
        self._periodic_at = now

    def end_unknown(self, order: Order, now: float) -> None:
        """End an order on an operator's word. It stays reserved if it could still arrive."""
        if (tracked := self._orders.reserved.get(order.id)) and tracked.is_open:
            tracked.unread.clear()
            tracked.counted = tracked.matched
            self._orders.end(
                tracked, Ending(self._orders.ending_by_absence(tracked, now).state, "settled by an operator"), now
            )

    def read_wallet(self, tokens: Sequence[str], at_once: bool, now: float) -> None:
        self._tokens = tokens
        if at_once:
            self._periodic_at = min(self._periodic_at, max(now, self._trades_checked_to + READ_LAG_SECS))

    # Requests and their results

    def due(self, now: float) -> list[VenueRequest]:
        requests: list[VenueRequest] = [*self._cancels.due(now), *self.availability.due(now)]
        is_check_due = self._orders.check_at is not None and now >= self._orders.check_at
        if not self._is_reading and now >= self._not_before and (now >= self._periodic_at or is_check_due):
            self._is_reading = True
            requests.append(self._plan_read(now))
        return requests

    def withheld(self, venue_id: str, refusal: Refusal, now: float) -> None:
        """The order never left."""
        self._orders.end(self._orders.by_venue_id[venue_id], Ending("rejected", *refusal), now, is_certain=True)

    @exact
    def posted(self, venue_id: str, reply: Accepted | Failed, now: float) -> None:
        tracked = self._orders.by_venue_id.get(venue_id)
        if isinstance(reply, Failed):
            self.availability.obey(reply, now)
        if tracked is None or not tracked.is_open:
            return
        if isinstance(reply, Failed) and reply.code == NOT_ENOUGH_BALANCE:
            self._refreshed.discard(tracked.order.token)
        if isinstance(reply, Accepted):
            if reply.venue_id and reply.venue_id != tracked.venue_id:
                self._rename(tracked, reply.venue_id, now)
            self._orders.accepted(tracked, reply, now)
        elif reply.code and tracked.may_arrive_until is not None:
            self._orders.end(tracked, _refused(tracked.order, reply.code, reply.text), now, is_certain=True)
        elif reply.code == NO_LIQUIDITY:
            self._orders.venue_ended(tracked, _refused(tracked.order, reply.code, reply.text), now)
        elif tracked.phase is Phase.POSTING:
            self._orders.lose(tracked, reply.text)

    @exact
    def cancelled(self, request: Cancel, reply: Mapping[str, bool] | Failed, now: float) -> None:
        """`reply` says of each id that the venue answered for whether it cancelled that order."""
        if isinstance(reply, Failed):
            self.availability.obey(reply, now)
            failure, answers = reply, dict[str, bool]()
        else:
            failure, answers = Failed("left out of the reply"), dict(reply)
        self._cancels.answered(request, None if answers.keys() >= {*request.ids} else failure, now)
        for tracked in filter(None, map(self._orders.by_venue_id.get, request.ids)):
            if tracked.venue_id not in answers:
                if tracked.is_open or tracked.cancel_wanted:
                    self._cancels.add(tracked.venue_id)
            elif answers[tracked.venue_id]:
                self._orders.venue_ended(tracked, Ending("cancelled"), now)
            elif tracked.is_open and tracked.phase is not Phase.ENDING and tracked.absences is None:
                tracked.absences = 0
                self._orders.check(
                    tracked, now + (READ_LAG_SECS if tracked.phase is Phase.RESTING else self._orders.delay(tracked))
                )

    @exact
    def read(self, request: Read, reply: AccountSnapshot | Failed, now: float) -> None:
        self._is_reading, self._not_before = False, now + BETWEEN_READS_SECS
        if isinstance(reply, Failed):
            self.availability.obey(reply, now)
            self._not_before = now + min(reply.retry_after or RETRY_SECS, 60)
            self._periodic_at = self._periodic_at if request.tokens is None else now
            return
        for tracked in self._orders.reserved.values():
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
        waits = (each.check_at for each in self._orders.reserved.values() if each.check_at is not None)
        self._orders.check_at = min(waits, default=None)

    def _rename(self, tracked: TrackedOrder, venue_id: str, now: float) -> None:
        self.availability.wrong_hash = f"the venue calls order {tracked.order.id} {venue_id}, which is not its hash"
        self._orders.by_venue_id[venue_id] = self._orders.by_venue_id.pop(tracked.venue_id)
        tracked.venue_id, self._periodic_at = venue_id, now
        self._report(Signed(tracked.order.id, venue_id, ""))

    # The user channel

    def channel(self, connected: bool, now: float) -> None:
        self.availability.connected_at, self._periodic_at = now if connected else None, now

    @exact
    def event(self, event: UserEvent, now: float) -> None:
        if isinstance(event, VenueOrder):
            if tracked := self._orders.by_venue_id.get(event.id):
                self._orders.hear_order(tracked, event, now)
            return
        self._hear_trade(event, now)
        if isinstance(event, Unreadable):
            self.read_wallet(self._tokens, True, now)

    # Reads

    def _plan_read(self, now: float) -> Read:
        """A read for a few orders leaves out what they do not need, since it can come several times a second."""
        is_periodic = now >= self._periodic_at
        due = [each for each in self._orders.reserved.values() if each.check_at is not None and each.check_at <= now]
        since = [after for each in self._orders.reserved.values() for after in each.unread.values()]
        if is_periodic:
            self._periodic_at = now + self._settings.reconcile_secs
            fills = (fill for each in self._orders.by_venue_id.values() for fill in each.fills.values())
            since += [fill.listed_after for fill in fills if fill.report.status in ("matched", "failed")]
            since.append(self._trades_checked_to - OVERLAP_SECS)
        else:
            since.append(self._trades_read_to - SHORT_OVERLAP_SECS)
        expected = None
        if is_periodic or any(each.is_open or each.may_arrive_until is not None for each in due):
            resting = (each for each in self._orders.reserved.values() if _should_be_listed(each, now))
            expected = [each.venue_id for each in islice(resting, MAX_LOOK_UPS)]
        return Read(now, int(min(since)), expected, self._tokens if is_periodic else None)

    def _listed(self, shown: VenueOrder, started: float, now: float) -> None:
        if (tracked := self._orders.by_venue_id.get(shown.id)) is None:
            return
        if tracked.is_open or shown.status != "live" or tracked.may_arrive_until is not None:
            self._orders.hear_order(tracked, shown, now)
        elif started > tracked.changed_at + READ_LAG_SECS:
            self._orders.cancel_again(tracked, now)
        is_still_there = tracked.is_open and shown.status in ("live", "delayed", None)
        if is_still_there and tracked.absences is not None and _is_due(tracked, started):
            tracked.absences = tracked.check_at = None
            self._cancels.add_unless_under_way(tracked.venue_id)

    def _move_on(self, request: Read, listed: set[str], now: float) -> None:
        """Take each order's next step that waited for this read."""
        released, expected = [], set(request.expected or ())
        for tracked in list(self._orders.reserved.values()):
            is_due = _is_due(tracked, request.started)
            is_absent = request.expected is not None and tracked.venue_id not in listed
            if tracked.phase is Phase.ENDED:
                may_rest_unseen = tracked.may_arrive_until is not None and not is_absent
                if is_due and tracked.knows_all_fills and not may_rest_unseen:
                    released.append(self._orders.release(tracked))
                elif is_due:
                    self._orders.check(tracked, now + READ_LAG_SECS)
            elif tracked.phase is Phase.ENDING:
                if is_due:
                    self._orders.await_fills(tracked, now)
            elif is_absent and tracked.absences is not None:
                if is_due:
                    self._orders.count_absence(tracked, now)
            elif is_absent and tracked.venue_id in expected:  # absence proves nothing until a cancel is answered
                tracked.check_at = None
                self._cancels.add_unless_under_way(tracked.venue_id)
            elif is_due and request.expected is not None:
                waits = tracked.phase is Phase.MATCHING or not tracked.knows_all_fills
                tracked.check_at = now + READ_LAG_SECS if waits else None
        if released:
            self._report(Released(released))

    def _finish_periodic(self, request: Read, reply: AccountSnapshot, now: float) -> None:
        self._trades_checked_to = self.availability.reconciled_at = request.started
        if self.availability.connected_at is None:
            self._periodic_at = min(self._periodic_at, now + READ_LAG_SECS)
        self._end_watches(request.started)
        self._outside = {name: at for name, at in self._outside.items() if at > now - WATCH_SECS}
        self.cash = self.cash if reply.cash is None else plain(reply.cash)
        could_be_any = any(isinstance(each, Unreadable) and not each.order_ids for each in reply.trades)
        in_doubt = [name for name, each in self._orders.reserved.items() if could_be_any or not each.knows_all_fills]
        unreadable = [token for token in request.tokens or () if token not in reply.shares]
        self._report(Balances(int((now - request.started) * 1e6), reply.cash, reply.shares, in_doubt, unreadable))

    def _end_watches(self, started: float) -> None:
        ended = []
        for tracked in list(self._orders.by_venue_id.values()):
            for fill in tracked.fills.values():
                if fill.report.status == "failed" and started > fill.changed_at + DOUBT_SECS:
                    fill.report = replace(fill.report, status="failed_for_good")
                    self._report(fill.report)
            secs = WATCH_SECS if tracked.may_arrive_until is None else DOUBT_SECS
            fills_are_final = not any(fill.report.status in ("matched", "failed") for fill in tracked.fills.values())
            if tracked.phase is Phase.RELEASED and fills_are_final and started > tracked.changed_at + secs:
                ended.append(self._orders.by_venue_id.pop(tracked.venue_id).order.id)
        if ended:
            self._report(WatchEnded(ended))

    # Fills

    def _hear_trade(self, trade: UserTrade | Unreadable, now: float) -> None:
        if isinstance(trade, Unreadable):
            for tracked in self._ours(trade.order_ids):
                if tracked.phase is not Phase.RELEASED:
                    tracked.unread.setdefault(_NO_ID, self._trades_read_to - SHORT_OVERLAP_SECS)
                    self._orders.progress(tracked, now)
            return
        ours = self._ours([trade.taker_order_id, *(part.order_id for part in trade.makers)])
        if not ours:  # a later report of a known trade may leave the orders' ids out
            unconfirmed = (each for each in self._orders.by_venue_id.values() if _has_trade(each, trade.id))
            ours = list(unconfirmed) if not (trade.taker_order_id and trade.makers) else []
        for tracked in ours:
            self._book(tracked, trade, now)
        for tracked in ours:
            self._orders.progress(tracked, now)
        if not ours:
            self._note_outside(trade, now)

    def _ours(self, venue_ids: Iterable[str | None]) -> list[TrackedOrder]:
        return [
            self._orders.by_venue_id[name]
            for name in dict.fromkeys(venue_ids)
            if name is not None and name in self._orders.by_venue_id
        ]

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
            if known is None or FILL_STATUS_RANKS[status] > FILL_STATUS_RANKS[known.report.status]:
                report = replace(fill, status=status, transaction=trade.transaction)
                tracked.fills[fill.id] = TrackedFill(report, now, known.listed_after if known else listed_after)
                if not tracked.is_open:
                    tracked.changed_at = now
                if status == "confirmed" and tracked.order.side == "BUY":
                    self._refreshed.discard(tracked.order.token)
                self._report(report)
        if was_never_shown and not tracked.is_open:
            if tracked.unfilled > TOLERANCE:
                self._orders.cancel_again(tracked, now)
            elif tracked.phase is Phase.ENDED:
                self._orders.check(tracked, now)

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
