"""The calls to the venue's contracts, encoded by the SDK. The only ones that write are split, merge and redeem."""

from collections.abc import Mapping
from decimal import Decimal
from typing import Final, NamedTuple

from eth_abi.abi import encode
from eth_utils.crypto import keccak

from polybus.polymarket.trading import sdk_private as private
from polybus.polymarket.trading.relayer_messages import Call
from polybus.wire.ids import canonical_id
from polymarket.types import EvmAddress

_CASH_BALANCE_OF: Final = keccak(text="balanceOf(address)")[:4]


class ContractRead(NamedTuple):
    """An `eth_call` whose result is one number."""

    to: str
    data: str


class Approval(NamedTuple):
    """Whether a contract may move the wallet's cash, for a split, and its shares, for a merge or a redemption."""

    markets: str
    cash: ContractRead
    shares: ContractRead


class Contracts:
    def __init__(self, config: private.EnvironmentConfig, wallet: str) -> None:
        self._config, self._wallet = config, EvmAddress(wallet)
        self._collateral, self._router = EvmAddress(config.collateral_token), EvmAddress(config.protocol_v2_router)

    def tokens_to_read(self, call: Call) -> tuple[str, ...]:
        """Those whose balances `encode` needs. A `v2` redemption has to state its amounts."""
        return call.tokens if call.kind == "redeem" and _is_v2(call) else ()

    def encode(self, call: Call, shares: Mapping[str, Decimal]) -> list[private.TransactionCall]:
        """Raises `ValueError` or the SDK's `UserInputError`."""
        if call.kind not in ("merge", "split", "redeem") or not call.tokens:
            raise ValueError("a call is a merge, a split or a redemption, and names its market's tokens")
        if call.kind == "redeem" and call.size:
            raise ValueError("a redemption takes the whole balance, so its size is 0")
        return self._encode_v2(call, shares) if _is_v2(call) else [self._encode_v1(call)]

    def _encode_v1(self, call: Call) -> private.TransactionCall:
        config = self._config
        adapter = EvmAddress(config.neg_risk_collateral_adapter if call.neg_risk else config.collateral_adapter)
        if call.kind == "redeem":
            return private.ctf_redeem_positions_call(ctf=adapter, collateral=self._collateral, condition_id=call.market)
        build = private.ctf_merge_positions_call if call.kind == "merge" else private.ctf_split_position_call
        amount = _millionths(call.size)
        return build(target=adapter, collateral=self._collateral, condition_id=call.market, amount=amount)

    def _encode_v2(self, call: Call, shares: Mapping[str, Decimal]) -> list[private.TransactionCall]:
        positions = {token: private.decode_v2_outcome_position_id(token) for token in call.tokens}
        if any(canonical_id(each.condition_id) != canonical_id(call.market) for each in positions.values()):
            raise ValueError("the tokens are not those of the market")
        if call.kind != "redeem":
            build = private.router_merge_call if call.kind == "merge" else private.router_split_call
            return [build(router=self._router, condition_id=call.market, amount=_millionths(call.size))]
        return [
            private.router_redeem_call(
                router=self._router,
                condition_id=call.market,
                outcome_index=position.outcome_index,
                amount=_millionths(shares[token]),
            )
            for token, position in positions.items()
            if shares[token]
        ]

    # Reads

    def cash_balance(self) -> ContractRead:
        return ContractRead(self._collateral, "0x" + (_CASH_BALANCE_OF + encode(["address"], [self._wallet])).hex())

    def share_balance(self, token: str) -> ContractRead:
        config = self._config
        keeper = config.position_manager if private.is_v2_position_id(token) else config.conditional_tokens
        call = private.erc1155_balance_of_call(token_address=EvmAddress(keeper), owner=self._wallet, token_id=token)
        return ContractRead(call.to, call.data)

    def approvals(self) -> list[Approval]:
        config = self._config
        return [
            self._approval("standard", config.collateral_adapter, config.conditional_tokens),
            self._approval("neg-risk", config.neg_risk_collateral_adapter, config.conditional_tokens),
            self._approval("v2", config.protocol_v2_router, config.position_manager),
        ]

    def _approval(self, markets: str, contract: str, keeper: str) -> Approval:
        owner, spender = self._wallet, EvmAddress(contract)
        cash = private.erc20_allowance_call(token_address=self._collateral, owner=owner, spender=spender)
        shares = private.erc1155_is_approved_for_all_call(
            token_address=EvmAddress(keeper), owner=owner, operator=spender
        )
        return Approval(markets, ContractRead(cash.to, cash.data), ContractRead(shares.to, shares.data))


def _is_v2(call: Call) -> bool:
    return any(map(private.is_v2_position_id, call.tokens))


def _millionths(size: Decimal) -> int:
    amount = size.scaleb(6)
    if not amount.is_finite() or amount <= 0 or amount != amount.to_integral_value():
        raise ValueError(f"a size is above 0 and has at most six decimals, unlike {size}")
    return int(amount)
