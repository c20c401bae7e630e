"""The checks of `doctor --trading` on a wallet that has logged in: whether the venue would take its orders."""

import time
from collections.abc import Sequence
from decimal import Decimal
from typing import Any, Final

from polybus.exchange.trading import Finding
from polybus.polymarket.trading.clob import Clob
from polybus.polymarket.trading.messages import Failed, Unreadable, UserTrade, VenueOrder
from polybus.polymarket.trading.reading import VenueReader, sample_of
from polybus.polymarket.trading.sdk import Sdk, asset_type
from polybus.wire.market import Market

NEG_RISK_ADAPTER: Final = "0xd91E80cF2E7be2e162c6513ceD06f1dD0dA35296"
RECENT_SECS: Final = 7 * 86_400
_APPROVE = "Enable trading at polymarket.com, or call the SDK's setup_trading_approvals. polybus grants none."
_APPROVE_ADAPTER = (
    f"Call the SDK's approve_erc20 for pUSD and approve_erc1155_for_all for the shares, each for {NEG_RISK_ADAPTER}."
    " setup_trading_approvals leaves it out, and polybus grants none."
)


async def check_funds(sdk: Sdk, clob: Clob, markets: Sequence[Market], max_total_cost: Decimal | None) -> list[Finding]:
    """Approvals are checked for each exchange contract that one of these markets trades on."""
    of_cash = await clob.balance_allowance(None)
    if (cash := None if isinstance(of_cash, Failed) else clob.reader.balance(of_cash)) is None:
        cause = of_cash.text if isinstance(of_cash, Failed) else "the venue's reply has none"
        return [Finding("balance", f"cannot read the balance: {cause}", "Check the network, and try again.")]
    deposit = "Deposit at polymarket.com. If your money is there already, live.wallet is not that wallet."
    found = [Finding("balance", f"the wallet has ${cash.normalize():f}", deposit if cash < 1 else None)]
    needed = max(min(cash, max_total_cost or cash).scaleb(6), Decimal(1))

    async def lacking(spender: str, market: Market) -> list[str]:
        of_shares = await clob.balance_allowance(market.tokens[0])
        allowed = {"buy": _allowance(of_cash, spender) >= needed, "sell": _allowance(of_shares, spender) > 0}
        return [f"{side} in markets such as {market.slug}" for side, is_allowed in allowed.items() if not is_allowed]

    examples = {sdk.exchange_of(market.tokens[0], market.neg_risk): market for market in markets}
    missing = [each for exchange, market in examples.items() for each in await lacking(exchange, market)]
    if missing:
        found.append(Finding("approvals", f"the wallet has no approval to {', or to '.join(missing)}", _APPROVE))
    elif examples:
        found.append(Finding("approvals", "the exchanges may move the wallet's cash and shares"))
    else:
        found.append(Finding("approvals", "the catalogue has no open market to check them with", "Try again later."))

    of_version_1 = [market for market in markets if asset_type(market.tokens[0]) == "CONDITIONAL"]
    # A wallet without it fails in the first neg-risk market, whether or not the catalogue has one now.
    if example := max(of_version_1, key=lambda market: market.neg_risk, default=None):
        if await lacking(NEG_RISK_ADAPTER, example):
            detail = (
                "the Neg Risk Adapter may not move the wallet's cash or shares, so neg-risk orders would be rejected"
            )
            found.append(Finding("neg-risk approvals", detail, _APPROVE_ADAPTER))
        else:
            found.append(Finding("neg-risk approvals", "the Neg Risk Adapter may move the wallet's cash and shares"))
    if sdk.wallet_type == "EOA":
        fix = "The venue refuses orders from new plain addresses. Remove live.wallet to use the Deposit Wallet."
        found.append(Finding("wallet type", "live.wallet is the key's own address", fix))
    if await clob.is_close_only():
        found.append(Finding("account", "the venue lets it only close positions", "Ask the venue's support."))
    return found


async def check_records(clob: Clob) -> Finding:
    """Read the wallet's open orders and recent trades as the trader would."""
    orders = await clob.rows("/data/orders", {})
    trades = await clob.rows("/data/trades", {"after": str(int(time.time()) - RECENT_SECS)})
    if isinstance(orders, Failed) or isinstance(trades, Failed):
        cause = next(each.text for each in (orders, trades) if isinstance(each, Failed))
        return Finding("records", f"cannot read the wallet's orders and trades: {cause}", "Check the network.")
    reader = VenueReader()
    bad = [row for row in orders if not _is_usable(reader.order(row))]
    bad += [row for row in trades if not _is_usable(reader.trade(row))]
    read = f"{len(orders)} open orders and {len(trades)} trades of the last 7 days"
    if bad:
        fix = "A live order with such a row would stay `unknown`. Upgrade polybus, or report the row."
        return Finding("records", f"cannot read {len(bad)} of {read}; the first is {sample_of(bad[0])}", fix)
    harmless = f"; harmless oddities: {', '.join(sorted(reader.oddities))}" if reader.oddities else ""
    return Finding("records", f"read all {read}{harmless}")


def _is_usable(row: VenueOrder | UserTrade | Unreadable) -> bool:
    """A trade that is still pending may lack its figures."""
    if isinstance(row, Unreadable) or row.status is None:
        return False
    if isinstance(row, VenueOrder) or row.status != "confirmed":
        return True
    has_parts = all(part.order_id and part.size and part.price for part in row.makers)
    return bool(row.taker_order_id) and (has_parts if row.makers else bool(row.size and row.price))


def _allowance(reply: Any, spender: str) -> int:
    allowances = reply.get("allowances") if isinstance(reply, dict) else None
    by_spender = (
        {name.lower(): str(amount) for name, amount in allowances.items()} if isinstance(allowances, dict) else {}
    )
    amount = by_spender.get(spender.lower(), "")
    return int(amount) if amount.isdecimal() else 0
