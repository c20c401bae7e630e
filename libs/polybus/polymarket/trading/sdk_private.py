"""All that we use of the official SDK's private modules and attributes. A newer SDK may move any of it."""

from typing import Any

from polymarket import AsyncSecureClient
from polymarket._internal.actions.orders.context import resolve_order_exchange_address
from polymarket._internal.actions.orders.post import build_post_order_request
from polymarket._internal.actions.orders.typed_data import _app_domain_separator as domain_separator
from polymarket._internal.actions.orders.typed_data import _order_contents_hash as order_contents_hash
from polymarket._internal.actions.orders.types import UnsignedOrder
from polymarket._internal.actions.relayer.calls import (
    TransactionCall,
    ctf_merge_positions_call,
    ctf_redeem_positions_call,
    ctf_split_position_call,
    erc20_allowance_call,
    erc1155_balance_of_call,
    erc1155_is_approved_for_all_call,
    router_merge_call,
    router_redeem_call,
    router_split_call,
)
from polymarket._internal.actions.relayer.deployed import fetch_deployed
from polymarket._internal.actions.relayer.gasless import (
    build_signed_deposit_wallet_payload,
    build_signed_payload_for_wallet_type,
)
from polymarket._internal.context import AsyncSecureClientContext
from polymarket._internal.environment import PRODUCTION_CONFIG, EnvironmentConfig, create_environment
from polymarket._internal.protocol import decode_v2_outcome_position_id, is_v2_position_id
from polymarket._internal.wallet import signature_type_for
from polymarket.clients._transport import AsyncTransport
from polymarket.clients.async_secure import _relayer_transaction_type_for_wallet as relayer_transaction_type

__all__ = [
    "PRODUCTION_CONFIG",
    "AsyncTransport",
    "EnvironmentConfig",
    "TransactionCall",
    "UnsignedOrder",
    "build_post_order_request",
    "build_signed_deposit_wallet_payload",
    "build_signed_payload_for_wallet_type",
    "context_of",
    "create_environment",
    "ctf_merge_positions_call",
    "ctf_redeem_positions_call",
    "ctf_split_position_call",
    "decode_v2_outcome_position_id",
    "domain_separator",
    "erc20_allowance_call",
    "erc1155_balance_of_call",
    "erc1155_is_approved_for_all_call",
    "fetch_deployed",
    "is_v2_position_id",
    "log_in",
    "order_contents_hash",
    "relayer_transaction_type",
    "resolve_order_exchange_address",
    "router_merge_call",
    "router_redeem_call",
    "router_split_call",
    "signature_type_for",
]


async def log_in(**arguments: Any) -> AsyncSecureClient:
    """The public `create` would go on to deploy a wallet that does not exist."""
    return await AsyncSecureClient._create(**arguments)


def context_of(client: AsyncSecureClient) -> AsyncSecureClientContext:
    return client._ctx
