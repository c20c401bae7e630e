"""The official SDK, in the tracker's terms. It never calls what would send a transaction or grant an approval."""

import asyncio
import dataclasses
from decimal import Decimal
from typing import Self

import msgspec
from eth_utils.crypto import keccak

from polybus.exchange.executor import Signed
from polybus.polymarket.trading.hosts import Hosts
from polybus.polymarket.trading.messages import (
    Accepted,
    AccountSnapshot,
    Failed,
    Read,
    Restriction,
    UserTrade,
    VenueOrder,
)
from polybus.runtime.config.live import LiveSettings
from polybus.runtime.log import add_secret, redact
from polybus.wire.accounts import Order
from polybus.wire.live import Redeemable
from polymarket import AsyncSecureClient, errors
from polymarket._internal.actions.orders import typed_data
from polymarket._internal.actions.orders.context import resolve_order_exchange_address
from polymarket._internal.actions.orders.types import UnsignedOrder
from polymarket._internal.actions.relayer.deployed import fetch_deployed
from polymarket._internal.environment import PRODUCTION_CONFIG, create_environment
from polymarket._internal.protocol import is_v2_position_id
from polymarket.clients.async_secure import _relayer_transaction_type_for_wallet
from polymarket.environments import PRODUCTION, Environment
from polymarket.models.clob import AssetType
from polymarket.models.clob.orders import SignedOrder
from polymarket.models.types import TokenId
from polymarket.types import EvmAddress

MILLION = Decimal(10**6)
HEARTBEAT_TIMEOUT_SECS = 2.5
_STATUSES: dict[int, Restriction] = {401: "unauthorised", 403: "unauthorised"}


def environment(hosts: Hosts) -> Environment:
    """For a simulator every URL is replaced, since one that was missed would stay real."""
    if hosts.simulator is None:
        return PRODUCTION
    urls = {
        each.name: (f"ws{hosts.simulator[4:]}" if "ws_" in each.name else hosts.simulator) + "/unused"
        for each in dataclasses.fields(PRODUCTION_CONFIG)
        if each.name.endswith("_url")
    }
    urls |= {"clob_url": hosts.api_url, "relayer_url": f"{hosts.simulator}/relayer"}
    urls |= {"data_url": f"{hosts.simulator}/data-api"}
    return create_environment(name="simulator", config=dataclasses.replace(PRODUCTION_CONFIG, **urls))  # type: ignore[arg-type]


def failure(error: Exception) -> Failed:
    """Only a refusal that the venue documents is certain."""
    reason = redact(str(error) or type(error).__name__)[:200]
    if isinstance(error, errors.RateLimitError):
        return Failed("too many requests", True, "rate_limited", error.retry_after)
    if not isinstance(error, errors.RequestRejectedError):
        return Failed(reason)
    restriction: Restriction | None = error.restriction or _STATUSES.get(error.status)
    if error.status == 503 and "currently disabled" in reason:
        restriction = "disabled"
    if error.status == 403 and "region" in reason:
        restriction = "region"
    certain = restriction is not None or (error.status in (400, 404) and "Duplicated" not in reason)
    return Failed(reason, certain, restriction, error.retry_after)


class Sdk:
    """A signature takes about a millisecond, on the event loop. A thread would hold the GIL for as long."""

    def __init__(self, client: AsyncSecureClient) -> None:
        self._client, self._context = client, client._ctx
        self.signer, self.wallet = str(self._context.signer.address), str(self._context.wallet)
        self.wallet_type, self.owns_wallet = self._context.wallet_type, self._context.signer_type == "OWNER"
        credentials = self._context.credentials
        self.auth = {"apiKey": credentials.key, "secret": credentials.secret, "passphrase": credentials.passphrase}
        for secret in self.auth.values():
            add_secret(secret)
        self._heartbeat_id = ""
        self._signing = asyncio.Lock()

    @classmethod
    async def log_in(cls, key: str, settings: LiveSettings, hosts: Hosts) -> Self:
        # `create` would go on to deploy a wallet that does not exist.
        client = await AsyncSecureClient._create(
            private_key=key, wallet=settings.wallet, environment=environment(hosts), nonce=settings.api_key_nonce
        )
        return cls(client)

    async def close(self) -> None:
        await self._client.close()

    async def is_deployed(self) -> bool:
        if self.wallet_type == "EOA":
            return True
        kind = _relayer_transaction_type_for_wallet(self.wallet_type)
        return await fetch_deployed(self._context.relayer, address=self.wallet, type=kind)

    async def is_close_only(self) -> bool:
        return await self._client.get_closed_only_mode()

    async def balance(self, token: str | None = None) -> tuple[Decimal, dict[str, int]]:
        """The cash, or else the shares of a token, and each spender's allowance."""
        kind: AssetType = "COLLATERAL"
        if token is not None:
            kind = "CONDITIONAL-V2" if is_v2_position_id(token) else "CONDITIONAL"
        found = await self._client.get_balance_allowance(asset_type=kind, asset_id=token)
        return found.balance / MILLION, {name.lower(): amount for name, amount in found.allowances.items()}

    def exchange_of(self, token: str, neg_risk: bool) -> EvmAddress:
        return resolve_order_exchange_address(
            self._context.environment_config, asset_id=TokenId(token), neg_risk=neg_risk
        )

    async def sign(self, order: Order) -> Signed:
        client, token = self._client, TokenId(order.token)
        market = await self._context.order_metadata.resolve_market(self._context, token_id=token)
        async with self._signing:
            await asyncio.sleep(0)  # in a burst, cancels and heartbeats get a turn after each signature
            if order.time_in_force == "GTC" or order.time_in_force == "GTD":
                signed = await client.create_limit_order(
                    asset_id=token,
                    side=order.side,
                    price=order.price,
                    size=order.size,
                    post_only=order.post_only,
                    expiration=order.expires_ms and order.expires_ms // 1000,
                )
            elif order.side == "BUY":
                amount = order.amount or order.size * order.price
                signed = await client.create_market_order(
                    asset_id=token, side="BUY", amount=amount, max_price=order.price, order_type=order.time_in_force
                )
            else:
                signed = await client.create_market_order(
                    asset_id=token,
                    side="SELL",
                    shares=order.size,
                    min_price=order.price,
                    order_type=order.time_in_force,
                )
        return Signed(order.id, self._hash(signed, market.neg_risk), msgspec.json.encode(signed).decode())

    def _hash(self, signed: SignedOrder, neg_risk: bool) -> str:
        """The EIP-712 digest, which is the order's id at the venue."""
        if self.wallet_type == "DEPOSIT_WALLET":  # its signature carries the hashes of the domain and the order
            return "0x" + keccak(b"\x19\x01" + bytes.fromhex(signed.signature[2:])[65:129]).hex()
        config = self._context.environment_config
        fields = {name: getattr(signed, name) for name in signed.__slots__ if name not in ("signature", "post_only")}
        exchange = self.exchange_of(signed.token_id, neg_risk)
        order = UnsignedOrder(chain_id=config.chain_id, exchange_address=exchange, **fields)
        version = "3" if is_v2_position_id(signed.token_id) else "2"
        domain = bytes.fromhex(typed_data._app_domain_separator(order, protocol_version=version)[2:])
        return "0x" + keccak(b"\x19\x01" + domain + typed_data._order_contents_hash(order)).hex()

    async def post(self, signed: Signed) -> Accepted | Failed:
        order = SignedOrder(**msgspec.json.decode(signed.payload))
        reply = await self._client.post_order(order)
        if not reply.ok:
            return Failed(redact(reply.message)[:200], certain=reply.code not in ("unknown", "unmatched"))
        shares = reply.taking_amount if order.side == "BUY" else reply.making_amount
        return Accepted(reply.order_id, reply.status, shares if reply.status == "matched" else Decimal(0))

    async def cancel(self, ids: list[str]) -> dict[str, bool]:
        reply = await self._client.cancel_orders(order_ids=ids)
        return {str(name): name not in reply.not_canceled for name in (*reply.canceled, *reply.not_canceled)}

    async def heartbeat(self) -> None:
        async with asyncio.timeout(HEARTBEAT_TIMEOUT_SECS):
            try:
                reply = await self._client.send_order_heartbeat(heartbeat_id=self._heartbeat_id)
            except errors.OrderHeartbeatMismatchError as mismatch:
                reply = await self._client.send_order_heartbeat(heartbeat_id=mismatch.heartbeat_id)
        self._heartbeat_id = reply.heartbeat_id

    async def read(self, request: Read) -> AccountSnapshot:
        client = self._client
        orders = [
            VenueOrder(each.id, each.size_matched, each.status) async for each in client.list_open_orders().iter_items()
        ]
        cash, _ = await self.balance()
        shares = {token: (await self.balance(token))[0] for token in request.tokens}
        rows = client.list_account_trades(after=str(request.trades_after)).iter_items()
        trades = [msgspec.convert(each.model_dump(), UserTrade) async for each in rows]
        return AccountSnapshot(orders, cash, shares, trades)

    async def redeemable(self) -> list[Redeemable]:
        rows = self._client.list_positions(user=self.wallet, status="REDEEMABLE").iter_items()
        return [
            Redeemable(
                slug=each.slug or each.condition_id,
                outcome=each.outcome or each.asset_id,
                size=each.current_size,
                value=each.current_value,
            )
            async for each in rows
            if each.redeemable and each.current_value
        ]
