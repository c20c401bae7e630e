"""Decodes what is sent to the venue's contracts. It needs the `live` extra, and is imported on first use."""

from collections.abc import Callable
from decimal import Decimal
from typing import Any

from eth_abi.abi import decode, encode
from eth_abi.exceptions import DecodingError
from eth_utils.crypto import keccak

from polybus.sim.balances import MILLION, UNLIMITED, Balances, converter_of
from polybus.sim.catalogue import SimCatalogue
from polybus.sim.chain import CallKind, Holdings, SimCall

COLLATERAL = "0xc011a7e12a19f7b1f670d46f03b03f3342e82dfb"
CONDITIONAL_TOKENS = "0x4d97dcd97ec945f40cf65f87097ace5ea0476045"
NEG_RISK_ADAPTER = "0xd91e80cf2e7be2e162c6513ced06f1dd0da35296"
POSITION_MANAGER = "0x006f54f7f9a22e0000cc2ab60031000000ae9fef"
_SHARE_VERSIONS = {CONDITIONAL_TOKENS: "v1", NEG_RISK_ADAPTER: "v1", POSITION_MANAGER: "v2"}

_SIGNATURES = (
    "splitPosition(address,bytes32,bytes32,uint256[],uint256)",
    "mergePositions(address,bytes32,bytes32,uint256[],uint256)",
    "redeemPositions(address,bytes32,bytes32,uint256[])",
    "split(bytes31,uint256)",
    "merge(bytes31,uint256)",
    "redeem(bytes31,uint256,uint256)",
    "balanceOf(address)",
    "balanceOf(address,uint256)",
    "balanceOfBatch(address[],uint256[])",
    "allowance(address,address)",
    "isApprovedForAll(address,address)",
)
_BY_SELECTOR = {keccak(text=signature)[:4]: signature for signature in _SIGNATURES}
_ADAPTER_KINDS: dict[str, CallKind] = {"splitPosition": "split", "mergePositions": "merge", "redeemPositions": "redeem"}


def read_call(catalogue: SimCatalogue, target: str, data: str) -> SimCall:
    """Raises ValueError for anything but a split, merge or redemption that is sent to its market's own contract."""
    match _decode(data):
        case function, (collateral, parent, condition, (1, 2), *amount) if function in _ADAPTER_KINDS:
            if collateral != COLLATERAL or any(parent):
                raise ValueError("the collateral or the parent collection is wrong")
            size = _units(amount[0] if amount else 0)
            version, call = "v1", SimCall(_ADAPTER_KINDS[function], f"0x{condition.hex()}", size)
        case "split", (condition, amount):
            version, call = "v2", SimCall("split", f"0x{condition.hex()}00", _units(amount))
        case "merge", (condition, amount):
            version, call = "v2", SimCall("merge", f"0x{condition.hex()}00", _units(amount))
        case "redeem", (condition, 0 | 1 as outcome, amount):
            version, call = "v2", SimCall("redeem", f"0x{condition.hex()}00", _units(amount), outcome)
        case _:
            raise ValueError("the call is not a split, a merge or a redemption")
    market = catalogue.market(call.market)
    if (version, target.lower()) != (market.version, converter_of(market).lower()):
        raise ValueError(f"{target} is not the contract for this market")
    return call


def answer_read(
    catalogue: SimCatalogue, balances: Balances, holdings_of: Callable[[str], Holdings], target: str, data: str
) -> str:
    """The result of an `eth_call`. Raises ValueError for one that would revert."""
    contract = target.lower()

    def shares(owner: str, token: int) -> int:
        market = catalogue.find(str(token))
        is_kept_here = market is not None and market.version == _SHARE_VERSIONS[contract]
        return _millionths(holdings_of(owner).shares.get(str(token), Decimal(0))) if is_kept_here else 0

    match _decode(data):
        case "balanceOf", (owner,) if contract == COLLATERAL:
            return _encode("uint256", _millionths(holdings_of(owner).cash))
        case "allowance", (_, spender) if contract == COLLATERAL:
            return _encode("uint256", UNLIMITED if balances.is_approved(spender, for_cash=True) else 0)
        case "balanceOf", (owner, token) if contract in _SHARE_VERSIONS:
            return _encode("uint256", shares(owner, token))
        case "balanceOfBatch", (owners, tokens) if contract in _SHARE_VERSIONS:
            return _encode("uint256[]", [shares(*pair) for pair in zip(owners, tokens, strict=True)])
        case "isApprovedForAll", (_, operator) if contract in _SHARE_VERSIONS:
            return _encode("bool", balances.is_approved(operator, for_cash=False))
    raise ValueError("the contract has no such function")


def _decode(data: str) -> tuple[str, tuple[Any, ...]]:
    """A function's name and arguments."""
    raw = bytes.fromhex(data.removeprefix("0x"))
    if raw[:4] not in _BY_SELECTOR:
        raise ValueError("the function is unknown")
    name, _, types = _BY_SELECTOR[raw[:4]].removesuffix(")").partition("(")
    try:
        arguments = decode(types.split(","), raw[4:])
    except DecodingError:
        raise ValueError("the arguments cannot be decoded") from None
    return name, tuple(each.lower() if isinstance(each, str) else each for each in arguments)


def _encode(kind: str, value: object) -> str:
    return "0x" + encode([kind], [value]).hex()


def _units(millionths: int) -> Decimal:
    return Decimal(millionths) / MILLION


def _millionths(amount: Decimal) -> int:
    return max(int(amount * MILLION), 0)
