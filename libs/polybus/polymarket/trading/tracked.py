"""What is known of one order at the venue, and of its fills."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from decimal import ROUND_FLOOR, Decimal
from enum import Enum, auto
from typing import Final, NamedTuple

from polybus.book.money import ZERO, fee_per_share, total
from polybus.exchange.executor import FillReport
from polybus.polymarket.trading.messages import MakerPart, UserTrade
from polybus.wire.accounts import FillStatus, Order, OrderState
from polybus.wire.market import Fee

TOLERANCE: Final = Decimal("0.01")
"""The venue's counts of shares can be this much off, by rounding."""
FEE_UNIT: Final = Decimal("0.00001")


class Phase(Enum):
    """Where an order stands at the venue, as far as we know. The comments give the state that bots see."""

    POSTING = auto()  # sent: the reply is awaited
    MATCHING = auto()  # sent: the venue has it, and it is in the taker delay or being matched
    RESTING = auto()  # open or partly filled
    LOST = auto()  # unknown: no reply came, and the venue has not shown it
    ENDING = auto()  # unchanged: the venue has ended it, and counts fills that we do not know yet
    ENDED = auto()  # a final state, and still reserved, since a fill could yet be reported
    RELEASED = auto()  # a final state, and only watched


class Ending(NamedTuple):
    state: OrderState
    reason: str | None = None
    detail: str | None = None


@dataclass(slots=True)
class TrackedFill:
    report: FillReport
    changed_at: float
    listed_after: float
    """A time before its trade."""


@dataclass(eq=False, slots=True)
class TrackedOrder:
    order: Order
    fee: Fee | None
    venue_id: str
    phase: Phase
    changed_at: float
    taker_delay_secs: float = 0
    cancel_wanted: bool = False
    may_arrive_until: float | None = None
    """Set while the venue has not shown that it ever got the order."""
    check_at: float | None = None
    """A read that begins then or later moves it on. None if it waits for nothing."""
    absences: int | None = None
    """The reads that have not listed it since the venue answered a cancel. None until then."""
    ending: Ending | None = None
    counted: Decimal = ZERO
    """The most shares that the venue has said are matched."""
    fills: dict[str, TrackedFill] = field(default_factory=dict)
    unread: dict[str, float] = field(default_factory=dict)
    """Its trades whose figures could not be read, by id, each with a time before it."""

    @property
    def is_open(self) -> bool:
        return self.phase not in (Phase.ENDED, Phase.RELEASED)

    @property
    def is_immediate(self) -> bool:
        return self.order.time_in_force in ("FOK", "FAK")

    @property
    def matched(self) -> Decimal:
        """As the venue counts, which includes fills that failed."""
        return total(each.report.size for each in self.fills.values())

    @property
    def knows_all_fills(self) -> bool:
        if self.unread or (self.counted and not self.fills):
            return False
        return self.matched >= self.counted - TOLERANCE

    @property
    def unfilled(self) -> Decimal:
        """In shares, or in money for an order that spends an amount."""
        if self.order.amount is None:
            return self.order.size - self.matched
        return self.order.amount - total(each.report.size * each.report.price for each in self.fills.values())

    def fills_in(self, trade: UserTrade, status: FillStatus) -> tuple[list[FillReport], bool]:
        """Its fills in a trade, and whether those are all. Figures that are known from before stand."""
        known = {name: each.report for name, each in self.fills.items() if each.report.venue_trade_id == trade.id}
        whole_trade = f"{trade.id}:t"
        parts = {whole_trade: None} if whole_trade in known else dict(self._parts(trade, status))
        is_complete = bool(known or parts) and all(report or name in known for name, report in parts.items())
        found = {name: report for name, report in parts.items() if report} | known
        is_taker = trade.taker_order_id == self.venue_id
        if not found and is_taker and status == "confirmed" and not trade.makers and trade.price and trade.size:
            return [self._report(trade, whole_trade, status, trade.price, trade.size, maker=False)], True
        return list(found.values()), is_complete

    def _parts(self, trade: UserTrade, status: FillStatus) -> Iterator[tuple[str, FillReport | None]]:
        """A fill's id, with None if its figures are missing."""
        for part in trade.makers:
            is_ours = part.order_id == self.venue_id
            if not is_ours and trade.taker_order_id != self.venue_id:
                continue
            name = f"{trade.id}:{(part.order_id or '')[-16:]}:{'m' if is_ours else 't'}"
            price = part.price if is_ours else self._taker_price(part)
            if is_ours and price is None and status == "confirmed":
                price = self.order.price  # a maker gets its own price, and no later report will say more
            if part.order_id and price and part.size:
                yield name, self._report(trade, name, status, price, part.size, maker=is_ours)
            else:
                yield name, None

    def _taker_price(self, part: MakerPart) -> Decimal | None:
        """The maker trades our outcome on the other side, or the other outcome on our side."""
        if part.price is None or not (part.token or part.side):
            return None
        same_outcome = part.token == self.order.token if part.token else part.side != self.order.side
        return part.price if same_outcome else 1 - part.price

    def _report(
        self, trade: UserTrade, name: str, status: FillStatus, price: Decimal, size: Decimal, *, maker: bool
    ) -> FillReport:
        fee = ZERO
        if self.fee and not maker:
            on_tick = price.quantize(Decimal("0.000001"))
            fee = (size * fee_per_share(self.fee, on_tick)).quantize(FEE_UNIT, ROUND_FLOOR)
        return FillReport(self.order.id, name, status, price, size, fee, maker, trade.id)
