"""The checks of `doctor --trading` on a wallet that has logged in: whether the venue would take its orders."""

from collections.abc import Sequence
from decimal import Decimal

from polybus.exchange.trading import Finding
from polybus.polymarket.trading.sdk import MILLION, Sdk
from polybus.wire.market import Market

_APPROVE = "Enable trading at polymarket.com, or call the SDK's setup_trading_approvals. polybus grants none."


async def check_funds(sdk: Sdk, markets: Sequence[Market], max_total_cost: Decimal | None) -> list[Finding]:
    """Approvals are checked for each exchange contract that one of these markets trades on."""
    cash, allowances = await sdk.balance()
    deposit = "Deposit at polymarket.com. If your money is there already, live.wallet is not that wallet."
    found = [Finding("balance", f"the wallet has ${cash:f}", deposit if cash < 1 else None)]
    needed = max(min(cash, max_total_cost or cash) * MILLION, Decimal(1))
    examples = {sdk.exchange_of(market.tokens[0], market.neg_risk).lower(): market for market in markets}
    missing = []
    for exchange, market in examples.items():
        _, of_shares = await sdk.balance(market.tokens[0])
        for side, allowed in ("buy", allowances.get(exchange, 0) >= needed), ("sell", of_shares.get(exchange, 0) > 0):
            if not allowed:
                missing.append(f"{side} in markets such as {market.slug}")
    if missing:
        found.append(Finding("approvals", f"the wallet has no approval to {', or to '.join(missing)}", _APPROVE))
    elif examples:
        found.append(Finding("approvals", "the exchanges may move the wallet's cash and shares"))
    else:
        found.append(Finding("approvals", "the catalogue has no open market to check them with", "Try again later."))
    if sdk.wallet_type == "EOA":
        fix = "The venue refuses orders from new plain addresses. Remove live.wallet to use the Deposit Wallet."
        found.append(Finding("wallet type", "live.wallet is the key's own address", fix))
    if await sdk.is_close_only():
        found.append(Finding("account", "the venue lets it only close positions", "Ask the venue's support."))
    return found
