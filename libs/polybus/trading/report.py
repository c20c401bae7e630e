"""The ledgers and their accounts, as people and programs see them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from decimal import Decimal
from itertools import islice
from typing import Final, TypeVar

import msgspec

from polybus.book import spell
from polybus.book.money import ZERO, exact, plain, total
from polybus.trading.baskets.ledger import STRATEGY_ACCOUNTS, count_name
from polybus.trading.core.blocks import HALTED, account_halt, halt_reason, halts, unknown_order_block
from polybus.trading.core.context import EngineSettings
from polybus.trading.core.engine import Engine
from polybus.trading.core.exposure import NOTHING, sum_of
from polybus.trading.core.ledger import Ledger, shown_cash
from polybus.trading.core.limits import DAILY_LOSS, LimitChecks
from polybus.trading.core.rows import position_of
from polybus.trading.ledgers import MODES, Ledgers
from polybus.trading.no_venue import LIVE_DISABLED
from polybus.trading.settings import TradingSettings
from polybus.wire.accounts import UNKNOWN_ACCOUNT, AccountReport, Block, Estimates, Mode, Order
from polybus.wire.errors import RequestError
from polybus.wire.orders import MAX_PAGE, LedgerReport, LedgerRequest, Position, Switch

T = TypeVar("T")
Marks = Callable[[str, str], Decimal | None]
"""The mark of a market's token."""

COUNTS: Final = ("approved", "rejected", "filled", "partial", "killed", "settled")
MAX_UNKNOWN_BLOCKS: Final = 20
_TOTALS_BYTES = 4096


@exact
def account_report(engine: Engine, name: str, marks: Marks, fills: int = 0) -> AccountReport:
    ledger = engine.ledger
    account, exposure = ledger.state.accounts[name], ledger.exposures.of_account(name)
    positions = [position_of(token, lot, marks(lot.market, token)) for token, lot in account.lots.items()]
    marked = [each.size * each.mark - each.cost for each in positions if each.mark is not None]
    return AccountReport(
        account=name,
        mode=ledger.state.mode,
        seq=account.seq,
        cash=shown_cash(account),
        available=plain(engine.limits.available(name)),
        realised=plain(account.realised),
        fees=plain(account.fees),
        marked=plain(account.realised + total(marked)) if len(marked) == len(positions) else None,
        worst_case=plain(account.realised + exposure.payout - exposure.cost),
        positions=positions,
        orders=[kept.order for kept in ledger.open_orders(name).values()],
        fills=list(islice(reversed(account.fills), fills)),
        budget=plain(account.budget),
        limits=engine.settings.limits_of(name),
        daily_loss=plain(ledger.exposures.loss(name)),
        at_risk=plain(exposure.at_risk),
        halt_reason=halt_reason(ledger.state, name),
        due=plain(account.due),
        conversions=ledger.conversions.open(name),
        may_fill=[
            kept.order for kept in ledger.state.watched.values() if kept.is_reserved and kept.order.account == name
        ],
        estimates=estimates(ledger, name),
    )


def estimates(ledger: Ledger, only: str | None = None) -> Estimates:
    accounts = [each for name, each in ledger.state.accounts.items() if only in (None, name)]
    rebates, rewards = total(each.rebates for each in accounts), total(each.rewards for each in accounts)
    return Estimates(rebates=plain(rebates), rewards=plain(rewards))


@exact
def totals(ledger: Ledger, only: str | None = None) -> dict[str, Decimal]:
    """Over all accounts of the ledger, or of one."""
    accounts = {name: each for name, each in ledger.state.accounts.items() if only in (None, name)}
    exposures, realised = ledger.exposures, total(account.realised for account in accounts.values())
    held = sum_of([NOTHING, *map(exposures.of_account, accounts)])
    events = [exposures.in_event(name, event) for name, account in accounts.items() for event in account.events]
    return {
        "realised": realised,
        "fees": total(account.fees for account in accounts.values()),
        "due": total(account.due for account in accounts.values()),
        "open_cost": held.cost,
        "open_payout": held.payout,
        "exposure": total(max(ZERO, each.cost - each.payout) for each in events),
        "at_risk": held.at_risk,
        "worst_case": realised + held.payout - held.cost,
        "daily_loss": exposures.total_loss() if only is None else exposures.loss(only),
    }


def switch(
    ledgers: Ledgers, settings: TradingSettings, account: str | None = None, venue_blocks: Sequence[Block] = ()
) -> Switch:
    """What stops trading: anywhere, or in one account."""
    modes = MODES if account is None else [_mode_of(ledgers, account)]
    in_use = [mode for mode in modes if mode == "paper" or settings.live.enabled or ledgers.of[mode].state.accounts]
    everywhere = [*(block for mode in in_use for block in _blocks(ledgers.of[mode], settings.of[mode])), *venue_blocks]
    blocks = [
        each for each in everywhere if each.mode in modes and (account is None or each.account in (None, account))
    ]
    reasons = (halt_reason(ledgers.of[mode].state, account) for mode in modes)
    reason = next((each for each in reasons if each is not None), None)
    orders = (kept.order for mode in modes for kept in ledgers.of[mode].state.open.values())
    return Switch(
        halted=any(each.code == HALTED and each.account in (None, account) for each in blocks),
        reason=reason,
        breaker_tripped=any(each.code == DAILY_LOSS for each in blocks),
        cancelling=sum(order.cancel_requested for order in orders if account in (None, order.account)),
        may_arrive=[order for order in _may_arrive(ledgers.of["live"]) if account in (None, order.account)][:MAX_PAGE],
        account=account,
        blocks=blocks,
    )


def _may_arrive(ledger: Ledger) -> Iterator[Order]:
    return (kept.order for kept in ledger.state.watched.values() if kept.is_reserved and kept.order.state == "rejected")


@exact
def ledger_report(
    ledgers: Ledgers,
    settings: TradingSettings,
    request: LedgerRequest,
    max_bytes: int = 1_000_000,
    venue_blocks: Sequence[Block] = (),
) -> LedgerReport:
    """One page, of which positions and history may each fill half."""
    only = request.account
    mode = request.mode if only is None else _mode_of(ledgers, only)
    if mode == "live" and not (settings.live.enabled or ledgers.of["live"].state.accounts):
        raise LIVE_DISABLED.error()
    ledger, baskets = ledgers.of[mode], ledgers.baskets.state
    stops = switch(ledgers, settings, only, venue_blocks)
    room = (max_bytes - _TOTALS_BYTES - len(msgspec.json.encode(stops.blocks))) // 2

    held = list(_positions(ledger, only))
    positions = _fitting(held[request.positions_from :], room)
    positions_end = request.positions_from + len(positions)

    has_baskets = only in (None, STRATEGY_ACCOUNTS[mode])
    messages = baskets.messages if has_baskets else []
    before = baskets.messages_ever if request.before is None else min(request.before, baskets.messages_ever)
    newer = baskets.messages_ever - before
    orders = _fitting(islice(reversed(messages), newer, newer + request.orders), room)

    tripped = (each for each in stops.blocks if each.code == DAILY_LOSS and each.mode == mode)
    return LedgerReport(
        mode=mode,
        has_live=bool(ledgers.of["live"].state.accounts),
        sources=sorted({source for each in ledgers.of.values() for source in each.state.sources}),
        halted=stops.halted,
        halt_reason=stops.reason,
        breaker_tripped=any(each.account in (None, only) for each in tripped),
        counts={name: baskets.counts.get(count_name(mode, name), 0) if has_baskets else 0 for name in COUNTS},
        positions=positions,
        orders=orders,
        next_before=before - len(orders) if newer + len(orders) < len(messages) else None,
        next_positions_from=positions_end if positions_end < len(held) else None,
        account=only,
        limits=settings.of[mode].limits if only is None else settings.of[mode].limits_of(only),
        blocks=stops.blocks,
        estimates=estimates(ledger, only),
        limit_use=[],  # a running trader adds these three
        refusals=[],
        latest_refusals=[],
        **{name: spell(amount) for name, amount in totals(ledger, only).items()},
    )


def _mode_of(ledgers: Ledgers, account: str) -> Mode:
    if (mode := ledgers.mode_of(account)) is None:
        raise RequestError(UNKNOWN_ACCOUNT, f"there is no account {account}")
    return mode


def _blocks(ledger: Ledger, settings: EngineSettings) -> Iterator[Block]:
    state, limits = ledger.state, LimitChecks(ledger, settings, lambda: None)
    yield from halts(state)
    yield from filter(None, (account_halt(state, name) for name in state.accounts))
    for name in (None, *state.accounts):
        if limits.breaker_tripped(name):
            owner = name or f"the {state.mode} accounts"
            cause = f"the daily loss of {owner} has reached its limit"
            remedy = "it ends at midnight UTC, or when the limit is raised; orders that close positions still pass"
            yield Block(mode=state.mode, code=DAILY_LOSS, cause=cause, remedy=remedy, account=name)
    for kept in islice(ledger.unknown.values(), MAX_UNKNOWN_BLOCKS):
        yield unknown_order_block(state.mode, kept.order)


def _positions(ledger: Ledger, only: str | None) -> Iterator[Position]:
    for name, account in ledger.state.accounts.items():
        if only not in (None, name):
            continue
        for token, lot in account.lots.items():
            yield Position(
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


def _fitting(rows: Iterable[T], room: int) -> list[T]:
    """At least one, so that paging moves on."""
    kept: list[T] = []
    for row in rows:
        room -= len(msgspec.json.encode(row)) + 1
        if room < 0 and kept:
            break
        kept.append(row)
    return kept
