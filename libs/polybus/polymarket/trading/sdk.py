"""The official SDK: it logs in and signs. It never calls what would send a transaction or grant an approval."""

import asyncio
import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import msgspec
from eth_utils.crypto import keccak

from polybus.exchange.executor import Signed
from polybus.polymarket.trading import sdk_private as private
from polybus.polymarket.trading.clob import Login
from polybus.polymarket.trading.contracts import Contracts
from polybus.polymarket.trading.hosts import Hosts
from polybus.runtime.config.live import LiveSettings
from polybus.runtime.log import add_secret
from polybus.wire.accounts import Order
from polybus.wire.live import Redeemable
from polymarket import AsyncSecureClient
from polymarket.environments import PRODUCTION, Environment
from polymarket.models.clob.orders import SignedOrder
from polymarket.models.types import TokenId
from polymarket.types import EvmAddress


class SignedTransaction(NamedTuple):
    body: Mapping[str, object]
    """What is posted to the relayer."""
    nonce: int
    deadline_s: int | None


def environment(hosts: Hosts) -> Environment:
    """For a simulator every URL is replaced, since one that was missed would stay real."""
    urls = {}
    if hosts.simulator:
        urls = {
            each.name: (f"ws{hosts.simulator[4:]}" if "ws_" in each.name else hosts.simulator) + "/unused"
            for each in dataclasses.fields(private.PRODUCTION_CONFIG)
            if each.name.endswith("_url")
        }
    urls |= {"clob_url": hosts.api_url, "gamma_url": hosts.gamma_url, "data_url": hosts.data_url}
    urls |= {"relayer_url": hosts.relayer_url, "rpc_url": hosts.rpc_url}
    config = dataclasses.replace(private.PRODUCTION_CONFIG, **urls)  # type: ignore[arg-type]
    return private.create_environment(name="simulator" if hosts.simulator else PRODUCTION.name, config=config)


def asset_type(token: str) -> str:
    return "CONDITIONAL-V2" if private.is_v2_position_id(token) else "CONDITIONAL"


class Sdk:
    """A signature takes about a millisecond, on the event loop. A thread would hold the GIL for as long."""

    def __init__(self, client: AsyncSecureClient) -> None:
        self._client, self._context = client, private.context_of(client)
        self.signer, self.wallet = str(self._context.signer.address), str(self._context.wallet)
        self.wallet_type, self.owns_wallet = self._context.wallet_type, self._context.signer_type == "OWNER"
        credentials = self._context.credentials
        secrets = credentials.key, credentials.secret, credentials.passphrase
        for secret in secrets:
            add_secret(secret)
        self.login = Login(self.signer, *secrets, private.signature_type_for(self.wallet_type))
        self.contracts = Contracts(self._context.environment_config, self.wallet)
        self._signing = asyncio.Lock()

    @classmethod
    async def log_in(cls, key: str, settings: LiveSettings, hosts: Hosts) -> Self:
        client = await private.log_in(
            private_key=key, wallet=settings.wallet, environment=environment(hosts), nonce=settings.api_key_nonce
        )
        return cls(client)

    async def close(self) -> None:
        await self._client.close()

    async def is_deployed(self) -> bool:
        if self.wallet_type == "EOA":
            return True
        kind = private.relayer_transaction_type(self.wallet_type)
        return await private.fetch_deployed(self._context.relayer, address=self.wallet, type=kind)

    @property
    def transaction_type(self) -> str | None:
        """The relayer's name for the wallet's type. A plain address has none."""
        kind = private.relayer_transaction_type(self.wallet_type)
        return kind.value if kind else None

    def exchange_of(self, token: str, neg_risk: bool) -> EvmAddress:
        return private.resolve_order_exchange_address(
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
        order = private.UnsignedOrder(chain_id=config.chain_id, exchange_address=exchange, **fields)
        version = "3" if private.is_v2_position_id(signed.token_id) else "2"
        domain = bytes.fromhex(private.domain_separator(order, protocol_version=version)[2:])
        return "0x" + keccak(b"\x19\x01" + domain + private.order_contents_hash(order)).hex()

    def body_of(self, signed: Signed) -> dict[str, Any]:
        """What is posted for the order."""
        order = SignedOrder(**msgspec.json.decode(signed.payload))
        return private.build_post_order_request(order, owner_api_key=self.login.api_key)[1]

    async def sign_transaction(
        self, calls: list[private.TransactionCall], nonce: int, credentials: Mapping[str, str]
    ) -> SignedTransaction:
        """It sends nothing. For a Safe or a proxy wallet the SDK reads the nonce again, with these credentials."""
        if self.wallet_type == "DEPOSIT_WALLET":
            body: dict[str, Any] = await private.build_signed_deposit_wallet_payload(
                self._context, calls=calls, metadata="", nonce=str(nonce)
            )
            return SignedTransaction(body, nonce, int(body["depositWalletParams"]["deadline"]))

        async def headers(method: str, path: str, body: str | None) -> Mapping[str, str]:
            return credentials

        relayer = private.AsyncTransport(base_url=self._context.environment_config.relayer_url, header_resolver=headers)
        try:
            context = dataclasses.replace(self._context, relayer=relayer)
            body = await private.build_signed_payload_for_wallet_type(context, calls=calls, metadata="")
        finally:
            await relayer.close()
        return SignedTransaction(body, int(str(body["nonce"])), None)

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
