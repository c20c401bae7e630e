"""What an operator should know of trading, in words."""

from collections.abc import Iterator
from typing import Final

from polybus.book import spell
from polybus.book.money import exact, total
from polybus.trading.baskets.ledger import STRATEGY_ACCOUNTS
from polybus.trading.core.blocks import HALTED
from polybus.trading.core.converter import describe_unknown
from polybus.trading.core.engine import Engine
from polybus.trading.core.limits import DAILY_LOSS
from polybus.trading.report import switch
from polybus.trading.system import TradingSystem
from polybus.wire.accounts import Block

MAX_OF_A_KIND: Final = 5
UNCONFIRMED_US: Final = 60_000_000
"""A fill is usually confirmed within seconds."""
REFUSAL_US: Final = 60_000_000
FAILED_REDEMPTIONS: Final = 3


@exact
def alerts(system: TradingSystem) -> list[str]:
    blocks, live = switch(system.ledgers, system.settings, None, system.venue_blocks()).blocks, system.engines["live"]
    now_us = system.context.now_us()
    kinds = [
        [_describe(block, blocks) for block in blocks if block.account is None and block.market is None],
        [_describe(block, blocks) for block in blocks if block.account or block.market],
        list(_unconfirmed(live, now_us)),
        list(_conversions(live)),
        list(low_wallet(live, now_us)),
        list(_unused_settings(system)),
    ]
    return [alert for kind in kinds for alert in list(dict.fromkeys(kind))[:MAX_OF_A_KIND]]


def _describe(block: Block, others: list[Block]) -> str:
    if block.code == HALTED and block.account:
        return f"the account {block.account} is halted: {block}"
    if block.code == HALTED:
        is_everywhere = block.mode == "paper" or any(
            each.mode == "paper" and each.cause == block.cause for each in others
        )
        return f"{'trading' if is_everywhere else 'live trading'} is halted: {block}"
    return str(block) if block.code == DAILY_LOSS or block.market else f"live orders are refused: {block}"


def _unconfirmed(engine: Engine, now_us: int) -> Iterator[str]:
    for fill in engine.ledger.pending_fills():
        resolved = engine.awaits_confirmation(fill.market)
        if fill.status == "matched" and (resolved or now_us > fill.at_us + UNCONFIRMED_US):
            what = f"a fill of {fill.account}/{fill.client_id} in {fill.slug}"
            yield f"{what} is matched and not confirmed; shares that it bought are neither sold nor paid until it is"


def _conversions(engine: Engine) -> Iterator[str]:
    yield from (describe_unknown(each) for each in engine.ledger.conversions.open() if each.state == "unknown")
    for name, account in engine.ledger.state.accounts.items():
        for winnings in (each for each in account.winnings.values() if each.failures >= FAILED_REDEMPTIONS):
            what = f"the winnings of {name} in {winnings.record.slug}"
            yield f"redeeming {what} has failed {winnings.failures} times (`polybus redeem` tries again, and says why)"


def low_wallet(engine: Engine, now_us: int) -> Iterator[str]:
    """When the wallet, and not a budget, is what refuses orders or would refuse the largest."""
    if (free := engine.wallet.free()) is None:
        return
    accounts = engine.ledger.state.accounts
    wanted = total(engine.ledger.exposures.available(name) + account.due for name, account in accounts.items())
    has_refused = engine.wallet_refused_us is not None and now_us < engine.wallet_refused_us + REFUSAL_US
    if not engine.wallet.is_read:
        if has_refused:
            yield "the wallet's cash cannot be read, so live purchases are refused: `polybus doctor --trading` says why"
    elif free < wanted and (has_refused or free < (engine.settings.limits.max_trade_cost or 0)):
        yield (
            f"the wallet has ${spell(free)} free, less than the ${spell(wanted)} that the live accounts may spend"
            " (deposit, `polybus redeem`, or lower their budgets)"
        )


def _unused_settings(system: TradingSystem) -> Iterator[str]:
    """A misspelt name would leave an account without its limits."""
    expected = {*system.settings.live_accounts, *STRATEGY_ACCOUNTS.values()}
    for name in system.settings.accounts:
        if name not in expected and system.ledgers.mode_of(name) is None:
            yield f"the settings have [accounts.{name}], and no bot has opened an account of that name"
