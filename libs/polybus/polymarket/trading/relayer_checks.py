"""The checks of `doctor --trading` on whether a wallet could merge, split and redeem. They send no transaction."""

import time
from decimal import Decimal
from typing import Final

from polybus.exchange.trading import Finding
from polybus.polymarket.trading.contracts import Contracts
from polybus.polymarket.trading.relayer import NEW_KEY, Relayer
from polybus.polymarket.trading.rpc import RpcError

MAX_BLOCK_AGE_SECS: Final = 60
_APPROVE = "Call the SDK's setup_trading_approvals. polybus grants none."


async def check_relayer(relayer: Relayer, contracts: Contracts, max_trade_cost: Decimal | None) -> list[Finding]:
    """Orders need none of this, so a wallet that cannot use the relayer gets only a warning."""
    if relayer.unavailable:
        detail = "polybus cannot merge, split or redeem for this wallet; orders are not affected"
        return [Finding("relayer", detail, relayer.unavailable, is_warning=True)]
    return [await _key(relayer), *await _chain(relayer, contracts, max_trade_cost)]


async def _key(relayer: Relayer) -> Finding:
    is_accepted = await relayer.accepts_key()
    if is_accepted is False:
        fix = f"It must belong to the owner of live.key_file. {NEW_KEY}"
        return Finding("relayer", "the relayer refuses the key in live.relayer_key_file", fix)
    if await relayer.nonce() is None:
        return Finding("relayer", "cannot read the wallet's nonce from the relayer", "Check the network.")
    if is_accepted is None:
        fix = "Merge a few pairs to find out."
        return Finding(
            "relayer", "the relayer answers, but does not say whether it knows the key", fix, is_warning=True
        )
    return Finding("relayer", "the relayer accepts the key, and pays this wallet's gas")


async def _chain(relayer: Relayer, contracts: Contracts, max_trade_cost: Decimal | None) -> list[Finding]:
    approvals, url = contracts.approvals(), relayer.rpc.url
    try:
        reads = await relayer.rpc.read([read for each in approvals for read in (each.cash, each.shares)])
    except RpcError as error:
        return [Finding("rpc", f"cannot read the chain through {url}: {error}", "Check the network.")]
    if (age_secs := time.time() - reads.block_time_s) > MAX_BLOCK_AGE_SECS:
        rpc = Finding("rpc", f"the newest block at {url} is {age_secs:.0f} s old", "Try again later.")
    else:
        rpc = Finding("rpc", f"{url} answers, and is up to date")

    needed, missing = (max_trade_cost or Decimal(1)).scaleb(6), []
    for approval, allowance, for_shares in zip(approvals, reads.numbers[::2], reads.numbers[1::2], strict=True):
        if allowance < needed:
            missing.append(f"split in {approval.markets} markets")
        if not for_shares:
            missing.append(f"merge or redeem in {approval.markets} markets")
    if missing:
        detail = f"the wallet has no approval to {', or to '.join(missing)}"
        return [rpc, Finding("merge approvals", detail, _APPROVE)]
    return [rpc, Finding("merge approvals", "the contracts that split, merge and redeem may move the cash and shares")]
