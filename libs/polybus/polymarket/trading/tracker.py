"""Follows each order at the venue, without I/O or a clock.

An order ends when the venue has said how much of it matched and those fills are known. Failing that, it is cancelled by
its hash, and ends when two reads no longer list it. Nothing here ever posts an order a second time.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import ROUND_FLOOR, Decimal

from polybus.book.money import fee_per_share
from polybus.exchange.executor import Discrepancy, Matched, MatchFailed, Reporter, SaleConfirmed, StateChanged
from polybus.exchange.trading import Holdings
from polybus.polymarket.trading.balances import TOLERANCE, ZERO, BalanceCheck, Transfer
from polybus.polymarket.trading.messages import (
    Accepted,
    AccountSnapshot,
    Cancel,
    Failed,
    Heartbeat,
    Read,
    UserTrade,
    VenueOrder,
)
from polybus.runtime.config.live import LiveSettings
from polybus.runtime.pacing import TokenBucket
from polybus.wire.accounts import FINAL_STATES, Order, OrderState
from polybus.wire.market import Market

NEVER = math.inf
FEE_UNIT = Decimal("0.00001")
HEARTBEAT_SECS = 3
"""The venue cancels after 10 s without one, so two may be lost."""
RETRY_SECS = 0.5
READ_LAG_SECS = 1
"""How long a change may take to show in a read, and so the time between the two reads that end an order."""
OVERLAP_SECS = 120
"""Each read of trades goes this far behind the last, for the venue's clock and its delays."""
WATCH_SECS = 3600
"""How long an order is remembered after its last change, for late fills and settlements."""
MAX_READS_FOR_FILLS = 10
CANCELS_PER_REQUEST = 50
PAUSE_SECS = {"restarting": 2, "post_only": 5, "cancel_only": 5, "disabled": 5, "rate_limited": 1, "unauthorised": 10}
_RANKS = {"": -1, "MATCHED": 0, "FAILED": 1, "CONFIRMED": 2}
"""A report never takes a fill back to a status of lower rank, so their order does not matter."""


@dataclass(eq=False, slots=True)
class _Tracked:
    order: Order
    record: Market
    venue_id: str
    state: OrderState
    changed_at: float
    posting: bool = False
    seen: bool = False
    """The venue has shown that it got the order."""
    rested: bool = False
    fills: dict[str, Transfer] = field(default_factory=dict)
    notional: Decimal = ZERO
    at_least: Decimal = ZERO
    """The most shares that the venue has said are matched."""
    ending: tuple[OrderState, str | None] | None = None
    """How the venue says it ended, with `at_least` as the whole of its fills."""
    cancel_wanted: bool = False
    listed_by: float = 0
    """If it rests, a read that starts after this lists it."""
    read_at: float = NEVER
    """Once it can no longer rest: a read that starts after this counts towards its end."""
    absences: int = 0
    inherited_closed: bool = False

    @property
    def matched(self) -> Decimal:
        """As the venue counts, which includes fills that failed."""
        return sum((abs(each.shares) for each in self.fills.values()), ZERO)

    @property
    def immediate(self) -> bool:
        return self.order.time_in_force in ("FOK", "FAK")

    @property
    def spends_amount(self) -> bool:
        return self.immediate and self.order.side == "BUY"


class OrderTracker:
    """Times are seconds since the epoch. Carry out what `due` returns, and pass each result back."""

    def __init__(self, settings: LiveSettings, report: Reporter, holdings: Holdings, now: float) -> None:
        self.balances = BalanceCheck(settings.balance_lag_secs)
        self._settings, self._report, self._holdings = settings, report, holdings
        self._all: dict[str, _Tracked] = {}
        self._open: dict[str, _Tracked] = {}
        """By `Order.id`; `_all` is by the venue's id."""
        self._to_cancel: dict[str, _Tracked] = {}
        self._cancelling: set[str] = set()
        self._cancel_at = 0.0
        # A little under the venue's lowest tier, since requests do not arrive as evenly as they leave.
        self._order_limit, self._cancel_limit = TokenBucket(36, 50), TokenBucket(72, 100)
        self._pauses: dict[str, tuple[float, str]] = {}
        self._connected = False
        self._connected_at = now
        self._reading = False
        self._read_at = now
        self._read_ended = self._reconciled = -NEVER
        self._trades_after = now - OVERLAP_SECS
        self._unsettled: dict[str, tuple[Transfer, float]] = {}
        """Fills that are not confirmed, each with a time before its trade."""
        self._foreign: set[str] = set()
        self._heartbeat_at = NEVER
        self._beating = False

    # The order manager's side

    def refusal(self, now: float, *, post_only: bool = True) -> str | None:
        for restriction, (until, reason) in self._pauses.items():
            if now < until and not (restriction == "post_only" and post_only):
                return reason
        if not self._connected:
            return "the venue's user channel is not connected"
        if self._reconciled < self._connected_at or now - self._reconciled > 3 * self._settings.reconcile_secs + 10:
            return "the account has not been reconciled with the venue"
        return None

    def submit(self, order: Order, record: Market, venue_id: str, now: float) -> bool:
        """Whether to post it now. If not, it has been rejected."""
        refusal = self.refusal(now, post_only=order.post_only)
        if refusal is None and self._to_cancel and now < self._cancel_at:
            refusal = "cancels are waiting, and go first"
        if refusal is None and not self._order_limit.take(now):
            refusal = "the venue's limit of orders a second is used up"
        if refusal:
            self._report(StateChanged(order.id, "rejected", refusal))
            return False
        self._track(order, record, venue_id, now).posting = True
        return True

    def cancel(self, orders: Sequence[Order]) -> None:
        for order in orders:
            if (tracked := self._open.get(order.id)) and not tracked.cancel_wanted:
                tracked.cancel_wanted = True
                if tracked.rested or not tracked.posting:
                    self._queue_cancel(tracked)

    def adopt(self, orders: Sequence[tuple[Order, Market]], now: float) -> None:
        for order, record in orders:
            if order.venue_id is None:
                if order.is_open:
                    self._report(StateChanged(order.id, "rejected", "the trader stopped before it was signed"))
                continue
            tracked = self._track(order, record, order.venue_id, now)
            tracked.at_least, tracked.inherited_closed = order.filled, not order.is_open
            tracked.seen = tracked.rested = order.state in ("open", "partly_filled")
            self._trades_after = min(self._trades_after, order.created_us / 1e6 - OVERLAP_SECS)
            if tracked.rested:
                tracked.state = "open"
            elif order.is_open:
                self._lose(tracked, "the trader stopped while it was being sent")
        self._read_at = self._connected_at = now

    def settle(self, order: Order, now: float) -> None:
        if tracked := self._open.get(order.id):
            self._finish(tracked, now, "settled by an operator")

    # Requests

    def due(self, now: float) -> list[Cancel | Heartbeat | Read]:
        requests: list[Cancel | Heartbeat | Read] = []
        while self._to_cancel and now >= self._cancel_at:
            ids = list(self._to_cancel)[:CANCELS_PER_REQUEST]
            if not self._cancel_limit.take(now, len(ids)):
                self._cancel_at = now + 0.1
                break
            for each in ids:
                del self._to_cancel[each]
            self._cancelling.update(ids)
            requests.append(Cancel(ids))
        if not self._beating and now >= self._heartbeat_at:
            self._beating, self._heartbeat_at = True, now + HEARTBEAT_SECS
            requests.append(Heartbeat())
        if not self._reading and now >= self._read_ended + RETRY_SECS and self._wants_read(now):
            self._reading, self._read_at = True, now + self._settings.reconcile_secs
            after = min([self._trades_after, *(before for _, before in self._unsettled.values())])
            requests.append(Read(now, int(after), self.balances.next_tokens(self._holdings())))
        return requests

    def _wants_read(self, now: float) -> bool:
        return now >= self._read_at or any(now >= each.read_at for each in self._open.values())

    def posted(self, venue_id: str, reply: Accepted | Failed, now: float) -> None:
        tracked = self._all[venue_id]
        tracked.posting, tracked.listed_by = False, now + READ_LAG_SECS
        if isinstance(reply, Failed):
            self._obey(reply, now)
        if tracked.state in FINAL_STATES:
            return
        if isinstance(reply, Accepted):
            self._accepted(tracked, reply, now)
        elif reply.certain and not tracked.seen:
            tracked.ending = (
                "cancelled" if "fully filled" in reply.reason or "to match" in reply.reason else "rejected",
                reply.reason,
            )
            self._finish(tracked, now)
        elif not tracked.rested:
            self._lose(tracked, reply.reason)

    def cancelled(self, request: Cancel, reply: Mapping[str, bool] | Failed, now: float) -> None:
        """`reply` says of each id that the venue answered for whether it cancelled that order."""
        self._cancelling.difference_update(request.ids)
        if isinstance(reply, Failed):
            self._obey(reply, now)
        for tracked in filter(None, map(self._all.get, request.ids)):
            if isinstance(reply, Failed) or tracked.venue_id not in reply:
                wait = reply.retry_after if isinstance(reply, Failed) else None
                self._cancel_at = max(self._cancel_at, now + (wait or RETRY_SECS))
                if tracked.state not in FINAL_STATES or tracked.cancel_wanted:
                    self._to_cancel[tracked.venue_id] = tracked
                continue
            tracked.seen |= reply[tracked.venue_id]
            if tracked.read_at == NEVER:
                tracked.read_at = now + (READ_LAG_SECS if tracked.rested else self._taker_delay(tracked))

    def heartbeat_sent(self, succeeded: bool, now: float) -> None:
        self._beating = False
        if not succeeded:
            self._heartbeat_at = now + RETRY_SECS

    def read(self, request: Read, reply: AccountSnapshot | Failed, now: float) -> None:
        self._reading, self._read_ended = False, now
        if isinstance(reply, Failed):
            self._obey(reply, now)
            self._read_at = self._read_ended = now + (reply.retry_after or RETRY_SECS)
            return
        foreign = {trade.id for trade in reply.trades if not self._trade(trade, now)}
        if foreign - self._foreign:
            self.balances.foreign_trade(now)
        self._foreign = foreign
        listed = {each.id: each for each in reply.orders if (each.status or "LIVE").endswith("LIVE")}
        for venue_id in [each for each in listed if each in self._all]:
            self._listed(self._all[venue_id], listed[venue_id], request.started, now)
        for tracked in list(self._open.values()):
            if tracked.venue_id not in listed and tracked.state not in FINAL_STATES:
                self._absent(tracked, request.started, now)
        for detail in self.balances.compare(reply.cash, reply.shares, self._holdings(), request.started):
            self._report(Discrepancy(detail))
        if request.started >= self._connected_at:  # else orders may have been adopted since it began
            self._reconciled, self._trades_after = request.started, request.started - OVERLAP_SECS
        if not self._connected:
            self._read_at = min(self._read_at, now + READ_LAG_SECS)
        self._forget(now)

    # The user channel

    def channel(self, connected: bool, now: float) -> None:
        self._connected, self._connected_at, self._read_at = connected, now, now

    def missed_event(self, now: float) -> None:
        self._read_at = now

    def event(self, event: VenueOrder | UserTrade, now: float) -> None:
        if isinstance(event, UserTrade):
            self._trade(event, now)
            return
        tracked = self._all.get(event.id)
        if tracked is None or tracked.state in FINAL_STATES:
            if tracked and event.type == "PLACEMENT" and not tracked.seen:
                self._read_at = now
            return
        tracked.seen, tracked.at_least = True, max(tracked.at_least, event.size_matched)
        status = event.status or ""
        if event.type == "CANCELLATION":
            reason = None if tracked.cancel_wanted else f"the venue ended it: {status or 'CANCELED'}"
            tracked.ending = ("expired", None) if "EXPIRED" in status else ("cancelled", reason)
        elif status == "MATCHED" and tracked.immediate:
            tracked.ending = ("cancelled", None)
        elif event.type == "PLACEMENT" and status in ("", "LIVE") and not tracked.immediate:
            self._rests(tracked)
        self._finish_if_complete(tracked, now)

    # One order's life

    def _track(self, order: Order, record: Market, venue_id: str, now: float) -> _Tracked:
        self._all[venue_id] = tracked = _Tracked(order, record, venue_id, order.state, now)
        if order.is_open:
            self._open[order.id] = tracked
            # Heartbeats cannot be disarmed, so once begun they go on.
            self._heartbeat_at = now if self._heartbeat_at == NEVER else self._heartbeat_at
        return tracked

    def _accepted(self, tracked: _Tracked, reply: Accepted, now: float) -> None:
        if reply.venue_id != tracked.venue_id:
            self._report(
                Discrepancy(f"the venue calls order {tracked.order.id} {reply.venue_id}, which is not its hash")
            )
            self._all[reply.venue_id], tracked.venue_id, self._read_at = tracked, reply.venue_id, now
        tracked.seen, tracked.at_least = True, max(tracked.at_least, reply.shares)
        if reply.status == "delayed":
            tracked.listed_by = now + self._taker_delay(tracked)
            self._read_at = min(self._read_at, tracked.listed_by)
        elif tracked.immediate and reply.shares:
            tracked.ending = ("cancelled", None)
        elif not tracked.immediate and reply.shares < tracked.order.size:
            self._rests(tracked)
        if tracked.cancel_wanted:
            self._queue_cancel(tracked)
        self._finish_if_complete(tracked, now)

    def _taker_delay(self, tracked: _Tracked) -> float:
        return max(self._settings.unknown_wait_secs, tracked.record.taker_delay_ms / 1000 + READ_LAG_SECS)

    def _rests(self, tracked: _Tracked) -> None:
        if tracked.ending:
            return
        if tracked.cancel_wanted and not tracked.rested:  # an earlier cancel may have come too soon
            tracked.read_at, tracked.absences = NEVER, 0
            self._to_cancel[tracked.venue_id] = tracked
        tracked.seen = tracked.rested = True
        self._set_state(tracked, "open")

    def _lose(self, tracked: _Tracked, reason: str) -> None:
        tracked.cancel_wanted = True
        self._queue_cancel(tracked)
        self._set_state(tracked, "unknown", reason)

    def _queue_cancel(self, tracked: _Tracked) -> None:
        if tracked.venue_id not in self._cancelling:
            self._to_cancel[tracked.venue_id] = tracked

    def _listed(self, tracked: _Tracked, shown: VenueOrder, started: float, now: float) -> None:
        if tracked.state in FINAL_STATES:
            if started > tracked.changed_at + READ_LAG_SECS or tracked.inherited_closed or not tracked.seen:
                tracked.seen = tracked.cancel_wanted = True
                tracked.changed_at = now
                self._queue_cancel(tracked)
                self._report(Discrepancy(f"order {tracked.order.id} is {tracked.state}, but rests at the venue"))
            return
        tracked.at_least = max(tracked.at_least, shown.size_matched)
        if tracked.ending is None:
            if started >= tracked.read_at:
                tracked.read_at, tracked.absences = NEVER, 0
            if tracked.cancel_wanted and tracked.read_at == NEVER:
                self._queue_cancel(tracked)
            self._rests(tracked)

    def _absent(self, tracked: _Tracked, started: float, now: float) -> None:
        if tracked.posting and not tracked.rested:
            return
        if tracked.read_at == NEVER:
            if started >= tracked.listed_by:  # absence proves nothing until the venue has answered a cancel
                self._queue_cancel(tracked)
            return
        if started < tracked.read_at:
            return
        tracked.absences += 1
        tracked.read_at = now + READ_LAG_SECS
        if tracked.absences >= 2 and tracked.matched >= tracked.at_least - TOLERANCE:
            self._finish(tracked, now)
        elif tracked.absences == MAX_READS_FOR_FILLS:
            detail = f"the venue matched {tracked.at_least:f} shares, but lists trades for {tracked.matched:f}"
            self._set_state(tracked, "unknown", detail)
            self._report(Discrepancy(f"order {tracked.order.id}: {detail}"))

    def _finish_if_complete(self, tracked: _Tracked, now: float) -> None:
        if tracked.state in FINAL_STATES:
            return
        whole = not tracked.spends_amount and tracked.matched >= tracked.order.size
        if whole or (tracked.ending and tracked.matched >= tracked.at_least):
            self._finish(tracked, now)
        elif tracked.ending:
            tracked.read_at = min(tracked.read_at, now + RETRY_SECS)
        elif tracked.matched < tracked.at_least or tracked.immediate:
            self._read_at = min(self._read_at, now + READ_LAG_SECS)

    def _finish(self, tracked: _Tracked, now: float, reason: str | None = None) -> None:
        order = tracked.order
        state: OrderState = "cancelled"
        if tracked.ending:
            state, reason = tracked.ending[0], reason or tracked.ending[1]
        elif not tracked.seen:
            state, reason = "rejected", reason or "the venue has no record of it"
        elif order.expires_ms and now >= order.expires_ms / 1000 - 60:
            state = "expired"
        if tracked.spends_amount:
            whole = tracked.notional >= (order.amount or order.size * order.price) - TOLERANCE
        else:
            whole = tracked.matched >= order.size
        del self._open[order.id]
        if tracked.ending or whole:
            tracked.cancel_wanted = False
            self._to_cancel.pop(tracked.venue_id, None)
        tracked.changed_at = now
        self._set_state(tracked, "filled" if whole else state, None if whole else reason)

    def _set_state(self, tracked: _Tracked, state: OrderState, reason: str | None = None) -> None:
        if tracked.state != state:
            tracked.state = state
            self._report(StateChanged(tracked.order.id, state, reason))

    # Fills

    def _trade(self, trade: UserTrade, now: float) -> bool:
        """Whether any of it is ours."""
        status = trade.status.removeprefix("TRADE_STATUS_")
        status = status if status in ("FAILED", "CONFIRMED") else "MATCHED"
        parts = list(self._our_parts(trade))
        for tracked, fill in parts:
            self._book(tracked, fill, status, now)
        for tracked, _ in parts:
            self._finish_if_complete(tracked, now)
        return bool(parts)

    def _our_parts(self, trade: UserTrade) -> Iterator[tuple[_Tracked, Matched]]:
        taker = self._all.get(trade.taker_order_id)
        for part in trade.maker_orders or ():
            name = f"{trade.id}:{part.order_id[-16:]}"
            if maker := self._all.get(part.order_id):
                yield maker, Matched(maker.order.id, f"{name}:m", part.price, part.matched_amount, ZERO, maker=True)
            if taker:
                price = part.price if part.asset_id == taker.order.token else 1 - part.price
                rate = fee_per_share(taker.record.fee, price) if taker.record.fee else ZERO
                fee = (part.matched_amount * rate).quantize(FEE_UNIT, ROUND_FLOOR)
                yield taker, Matched(taker.order.id, f"{name}:t", price, part.matched_amount, fee, maker=False)
        if taker and not trade.maker_orders:  # only the makers' parts have the prices, and a read has those
            taker.seen, taker.at_least = True, max(taker.at_least, trade.size)
            self._read_at = 0

    def _book(self, tracked: _Tracked, fill: Matched, status: str, now: float) -> None:
        transfer = tracked.fills.get(fill.id)
        if transfer is None:
            shares = fill.size if tracked.order.side == "BUY" else -fill.size
            transfer = tracked.fills[fill.id] = Transfer(tracked.order.token, -shares * fill.price - fill.fee, shares)
            tracked.notional += fill.size * fill.price
            self._unsettled[fill.id] = transfer, self._trades_after
        before = transfer.status
        if _RANKS[status] <= _RANKS[before]:
            return
        tracked.seen, tracked.changed_at = True, now
        self.balances.record(transfer, status, now)
        if status == "CONFIRMED":
            self._unsettled.pop(fill.id, None)
        if status == "FAILED":
            self._report(MatchFailed(fill.order, fill.id, fill))
        elif before != "MATCHED":
            self._report(fill)
        if status == "CONFIRMED" and tracked.order.side == "SELL":
            self._report(SaleConfirmed(fill.order, fill.id))

    def _forget(self, now: float) -> None:
        oldest = now - WATCH_SECS
        self._unsettled = {key: each for key, each in self._unsettled.items() if each[0].changed_at > oldest}
        self._all = {
            key: each for key, each in self._all.items() if each.changed_at > oldest or each.state not in FINAL_STATES
        }

    def _obey(self, failure: Failed, now: float) -> None:
        if failure.restriction:
            secs = NEVER if failure.restriction == "region" else failure.retry_after or PAUSE_SECS[failure.restriction]
            self._pauses[failure.restriction] = now + secs, f"the venue said: {failure.reason}"
