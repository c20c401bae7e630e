"""The ledger as people and programs see it."""

from collections.abc import Iterable
from decimal import Decimal
from itertools import islice
from typing import TypeVar

import msgspec

from polybus.book import spell
from polybus.runtime.config.trading import TraderSettings
from polybus.strategy.money import ZERO, exact, total
from polybus.trading.ledger import COUNTS, Ledger
from polybus.wire.orders import LedgerReport, LedgerRequest, Position

T = TypeVar("T")
_TOTALS_BYTES = 4096


@exact
def totals(ledger: Ledger, now_us: int) -> dict[str, Decimal]:
    held = [(holding.cost, holding.least_payout) for holding in ledger.state.holdings.values()]
    return {
        "realised": ledger.state.realised,
        "fees": ledger.state.fees,
        "open_cost": total(cost for cost, _ in held),
        "open_payout": total(payout for _, payout in held),
        "exposure": total(max(ZERO, cost - payout) for cost, payout in held),
        "worst_case": ledger.worst_case,
        "daily_loss": ledger.daily_loss(now_us),
    }


def report(
    ledger: Ledger, settings: TraderSettings, request: LedgerRequest, now_us: int, max_bytes: int = 1_000_000
) -> LedgerReport:
    """One page, of which positions and history may each fill half."""
    state, lots, room = ledger.state, ledger.lots, (max_bytes - _TOTALS_BYTES) // 2
    positions = _fitting(
        (
            Position(
                group=lot.group,
                market=lot.market,
                slug=lot.slug,
                token=token,
                outcome=lot.outcome,
                size=spell(lot.size),
                cost=spell(lot.cost),
                ended=lot.ended,
            )
            for token, lot in lots[request.positions_from :]
        ),
        room,
    )
    before = state.entries if request.before is None else min(request.before, state.entries)
    newer = state.entries - before
    orders = _fitting(islice(reversed(ledger.history), newer, newer + request.orders), room)
    positions_end = request.positions_from + len(positions)
    return LedgerReport(
        sources=state.sources,
        halted=state.halt_reason is not None,
        halt_reason=state.halt_reason,
        breaker_tripped=ledger.breaker_tripped(settings.max_daily_loss, now_us),
        counts={name: state.counts.get(name, 0) for name in COUNTS},
        positions=positions,
        orders=orders,
        next_before=before - len(orders) if newer + len(orders) < len(ledger.history) else None,
        next_positions_from=positions_end if positions_end < len(lots) else None,
        **{name: spell(amount) for name, amount in totals(ledger, now_us).items()},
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
