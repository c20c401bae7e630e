"""The ledger's facts as messages for bots, and as rows for the history."""

from decimal import Decimal

from polybus.book.money import plain, to_millionths
from polybus.exchange.executor import FillReport
from polybus.trading.core.fill_states import BOOKED
from polybus.trading.core.positions import Lot
from polybus.wire.accounts import AccountPosition, Conversion, Fill, Order, Payout
from polybus.wire.history import ConversionRow, FillRow, OrderRow, PayoutRow

_OF_ORDER = ("account", "client_id", "mode", "market", "slug", "token", "outcome", "side")


def fill_row(report: FillReport, order: Order, at_us: int) -> FillRow:
    """An order's id can be used again once the journal is lost or its account deleted, so the key has its time too."""
    return FillRow(
        key=f"{order.created_us}/{report.id}",
        at_us=at_us,
        id=report.id,
        **{name: getattr(order, name) for name in _OF_ORDER},
        size=plain(report.size),
        price=to_millionths(report.price),
        notional=to_millionths(report.size * report.price),
        fee=to_millionths(report.fee),
        maker=report.maker,
        status=report.status,
        venue_order_id=order.venue_id,
        venue_trade_id=report.venue_trade_id,
    )


def fill_message(row: FillRow, at_us: int) -> Fill:
    """Announces the last change of the row that booked it or took it back."""
    return row.as_fill(row.seqs[-1], at_us, reversed=row.status not in BOOKED)


def order_row(order: Order) -> OrderRow:
    key = f"{order.created_us}/{order.id}"
    return OrderRow(key=key, at_us=order.created_us, mode=order.mode, account=order.account, order=order)


def conversion_row(conversion: Conversion) -> ConversionRow:
    key, at_us = f"{conversion.created_us}/{conversion.id}", conversion.updated_us
    return ConversionRow(key=key, at_us=at_us, mode=conversion.mode, account=conversion.account, conversion=conversion)


def payout_row(payout: Payout, key: str) -> PayoutRow:
    return PayoutRow(key=key, **{name: getattr(payout, name) for name in Payout.__struct_fields__})


def position_of(token: str, lot: Lot, mark: Decimal | None = None) -> AccountPosition:
    return AccountPosition(
        market=lot.market,
        slug=lot.slug,
        token=token,
        outcome=lot.outcome,
        size=plain(lot.size),
        cost=plain(lot.cost),
        mark=mark,
    )
