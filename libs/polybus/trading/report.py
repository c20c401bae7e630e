"""The ledger and its accounts, as people and programs see them."""

from collections.abc import Callable, Iterable
from decimal import Decimal
from itertools import islice
from typing import Final, TypeVar

import msgspec

from polybus.book import BookView, spell
from polybus.book.money import ZERO, exact, total
from polybus.trading.ledger import Ledger, count_name, position_of
from polybus.trading.risk import RiskLimits
from polybus.trading.rules import plain
from polybus.wire.accounts import AccountReport, Accounts, AccountsRequest
from polybus.wire.books import LIVE
from polybus.wire.errors import RequestError
from polybus.wire.orders import LedgerReport, LedgerRequest, Position

T = TypeVar("T")
Marks = Callable[[str, str], Decimal | None]
"""The mark of a market's token."""

COUNTS: Final = ("approved", "rejected", "filled", "partial", "killed", "settled")
_TOTALS_BYTES = 4096


def midpoint(book: BookView | None, token: str) -> Decimal | None:
    """Of a live book. An empty side counts as a bid of 0 or an ask of 1."""
    levels = book.books.get(token) if book and book.status == LIVE else None
    if levels is None or not (levels.bids or levels.asks):
        return None
    return plain((Decimal(levels.best_bid if levels.bids else 0) + Decimal(levels.best_ask if levels.asks else 1)) / 2)


@exact
def account_report(ledger: Ledger, name: str, marks: Marks, fills: int = 0) -> AccountReport:
    account, exposure = ledger.state.accounts[name], ledger.exposure(name)
    positions = [position_of(token, lot, marks(lot.market, token)) for token, lot in account.lots.items()]
    marked = [each.size * each.mark - each.cost for each in positions if each.mark is not None]
    return AccountReport(
        account=name,
        mode=account.mode,
        seq=account.seq,
        cash=plain(account.cash),
        available=plain(account.cash - exposure.reserved),
        realised=plain(account.realised),
        fees=plain(account.fees),
        marked=plain(account.realised + total(marked)) if len(marked) == len(positions) else None,
        worst_case=plain(account.realised + exposure.payout - exposure.cost),
        positions=positions,
        orders=[kept.order for kept in ledger.open_orders(name)],
        fills=account.fills[: -fills - 1 : -1],
    )


def accounts_report(ledger: Ledger, request: AccountsRequest, marks: Marks) -> Accounts:
    if request.account and request.account not in ledger.state.accounts:
        raise RequestError("unknown_account", f"there is no account {request.account}")
    names = [request.account] if request.account else ledger.state.accounts
    return Accounts([account_report(ledger, name, marks, request.fills) for name in names])


@exact
def totals(ledger: Ledger, risk: RiskLimits, now_us: int) -> dict[str, Decimal]:
    """Over all accounts of the limits' mode."""
    accounts, held = ledger.accounts(risk.mode), ledger.total_exposure(risk.mode)
    events = [ledger.exposure(name, event) for name, account in accounts.items() for event in account.events]
    return {
        "realised": total(account.realised for account in accounts.values()),
        "fees": total(account.fees for account in accounts.values()),
        "open_cost": held.cost,
        "open_payout": held.payout,
        "exposure": total(max(ZERO, each.cost - each.payout) for each in events),
        "at_risk": held.at_risk,
        "worst_case": ledger.worst_case(risk.mode),
        "daily_loss": risk.daily_loss(now_us),
    }


@exact
def ledger_report(
    ledger: Ledger, risk: RiskLimits, request: LedgerRequest, now_us: int, max_bytes: int = 1_000_000
) -> LedgerReport:
    """One page, of which positions and history may each fill half."""
    state, room = ledger.state, (max_bytes - _TOTALS_BYTES) // 2
    lots = [(name, *held) for name, account in ledger.accounts(risk.mode).items() for held in account.lots.items()]
    positions = _fitting(
        (
            Position(
                account=name,
                group=lot.group,
                market=lot.market,
                slug=lot.slug,
                token=token,
                outcome=lot.outcome,
                size=spell(lot.size),
                cost=spell(lot.cost),
                ended=lot.ended,
            )
            for name, token, lot in lots[request.positions_from :]
        ),
        room,
    )
    before = state.history_length if request.before is None else min(request.before, state.history_length)
    newer = state.history_length - before
    orders = _fitting(islice(reversed(state.history), newer, newer + request.orders), room)
    positions_end = request.positions_from + len(positions)
    return LedgerReport(
        mode=risk.mode,
        has_live=bool(ledger.accounts("live")),
        sources=state.sources,
        halted=state.halt_reason is not None,
        halt_reason=state.halt_reason,
        breaker_tripped=risk.breaker_tripped(now_us),
        counts={name: state.counts.get(count_name(risk.mode, name), 0) for name in COUNTS},
        positions=positions,
        orders=orders,
        next_before=before - len(orders) if newer + len(orders) < len(state.history) else None,
        next_positions_from=positions_end if positions_end < len(lots) else None,
        **{name: spell(amount) for name, amount in totals(ledger, risk, now_us).items()},
    )


def _fitting(rows: Iterable[T], room: int) -> list[T]:
    """At least one, so that paging moves on."""
    kept: list[T] = []
    for row in rows:
        room -= len(msgspec.json.encode(row)) + 1
        if room < 0 and kept:
            break
        kept.append(row)
    return kept
