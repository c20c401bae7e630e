"""Merges, splits and redemptions, through the venue's relayer. No method raises for a failure of the venue.

The SDK encodes and signs a transaction, and we post it ourselves, once. The SDK's own sending signs again with a fresh
nonce after some refusals, loses the transaction's id if the reply has a new state, and has no last check.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from decimal import Decimal
from typing import TYPE_CHECKING, Any, Final, NamedTuple
from urllib.parse import quote

import aiohttp
import msgspec

from polybus.exchange.executor import Refusal
from polybus.polymarket.trading import relayer_reading as reading
from polybus.polymarket.trading.guarded_http import Guard, guarded_session
from polybus.polymarket.trading.hosts import Hosts
from polybus.polymarket.trading.reading import VenueReader, decimal_of, decode_json
from polybus.polymarket.trading.relayer_messages import (
    VALID_SECS,
    Activity,
    Balances,
    Call,
    NotSent,
    Status,
    Submitted,
    Unanswered,
)
from polybus.polymarket.trading.rpc import Rpc, RpcError
from polybus.runtime.log import Log, redact

if TYPE_CHECKING:  # the SDK is optional, and takes seconds to import
    from polybus.polymarket.trading.sdk import Sdk, SignedTransaction

__all__ = [
    "VALID_SECS",
    "Activity",
    "Balances",
    "Call",
    "NotSent",
    "Relayer",
    "Status",
    "Submitted",
    "Unanswered",
    "unavailable",
]

READ_SECS: Final = 10
SUBMIT_SECS: Final = 30
ACTIVITY_PAGE: Final = 500
MAX_ACTIVITY_PAGES: Final = 100
NEW_KEY: Final = (
    "Create a relayer API key at polymarket.com, under Settings > API Keys."
    " Save it in a file of mode 600, as live.relayer_key_file."
)

log = Log(__name__)


def unavailable(*, has_key: bool, wallet_type: str) -> str | None:
    """Why this wallet cannot merge, split or redeem, with the remedy. None if it can."""
    if wallet_type == "EOA":
        return (
            "live.wallet is the key's own address, which would pay gas to merge, split or redeem."
            " Remove live.wallet to use the Deposit Wallet."
        )
    return None if has_key else f"Merging, splitting and redeeming need a relayer key. {NEW_KEY}"


class _Reply(NamedTuple):
    status: int
    body: Any
    """None if it is not JSON."""
    retry_after: float | None

    @property
    def is_success(self) -> bool:
        return 200 <= self.status < 300

    @property
    def error(self) -> str:
        return reading.error_of(self.body) or f"HTTP {self.status}"


class _NoReply(NamedTuple):
    error: str
    may_have_arrived: bool


class Relayer:
    """The reads work without a relayer key."""

    def __init__(
        self, sdk: "Sdk", hosts: Hosts, key: str | None, http: aiohttp.ClientSession, reader: VenueReader
    ) -> None:
        self._sdk, self._hosts, self._http, self._reader = sdk, hosts, http, reader
        self._credentials = {"RELAYER_API_KEY": key, "RELAYER_API_KEY_ADDRESS": sdk.signer} if key else {}
        # A kept connection that the relayer has closed meanwhile would leave a transaction unanswered.
        self._posting = guarded_session(hosts.relayer_url, keep_alive=False)
        self._corrected_nonces: dict[int, int] = {}
        """The nonce that the relayer last refused, and the one that it asked for instead."""
        self.rpc = Rpc(hosts.rpc_url, http)
        self.unavailable = unavailable(has_key=key is not None, wallet_type=sdk.wallet_type)
        self.has_deadline = sdk.wallet_type == "DEPOSIT_WALLET"
        """Whether `VALID_SECS` holds for this wallet."""

    async def close(self) -> None:
        await self._posting.close()

    async def submit(self, calls: Sequence[Call], may_send: Callable[[], bool]) -> Submitted | NotSent | Unanswered:
        """Post the calls as one transaction, at most once. `may_send` is asked right before its bytes are written."""
        if self.unavailable:
            return NotSent("unavailable", self.unavailable)
        signed = await self._sign(calls)
        if isinstance(signed, NotSent):
            return signed
        guard = Guard(lambda: None if may_send() else Refusal("withdrawn", "it was withdrawn before it was sent"))
        reply = await _reply_to(
            self._posting.post(
                f"{self._hosts.relayer_url}/submit",
                data=msgspec.json.encode(signed.body),
                headers=self._credentials,
                allow_redirects=False,  # following one would post it a second time
                timeout=aiohttp.ClientTimeout(total=SUBMIT_SECS, connect=READ_SECS),
                trace_request_ctx=guard,
            )
        )
        if guard.refusal:
            return NotSent("withdrawn", guard.refusal.detail)
        return self._outcome(signed, reply)

    async def _sign(self, calls: Sequence[Call]) -> "SignedTransaction | NotSent":
        contracts = self._sdk.contracts
        shares: Mapping[str, Decimal] = {}
        if not calls:
            return NotSent("invalid", "a transaction needs a call")
        if tokens := [token for call in calls for token in contracts.tokens_to_read(call)]:
            if (balances := await self.balances(tokens)) is None:
                return NotSent("unreachable", "cannot read the shares to redeem", reading.RETRY_SECS)
            shares = balances.shares
        try:
            encoded = [each for call in calls for each in contracts.encode(call, shares)]
        except Exception as error:
            return NotSent("invalid", _cause(error))
        if not encoded:
            return NotSent("nothing_to_redeem", "the wallet has no shares in these markets")
        nonce = await self._read_nonce()
        if isinstance(nonce, NotSent):
            return nonce
        try:
            return await self._sdk.sign_transaction(encoded, nonce, self._credentials)
        except Exception as error:  # for some wallets the SDK reads from the relayer or the chain
            return NotSent("unreachable", f"cannot sign the transaction: {_cause(error)}", reading.RETRY_SECS)

    def _outcome(self, signed: "SignedTransaction", reply: _Reply | _NoReply) -> Submitted | NotSent | Unanswered:
        if isinstance(reply, _NoReply):
            if reply.may_have_arrived:
                return Unanswered(reply.error, signed.nonce, signed.deadline_s)
            return NotSent("unreachable", reply.error, reading.RETRY_SECS)
        if name := reading.transaction_id_of(reply.body):
            self._corrected_nonces = {}
            return Submitted(name, signed.nonce, signed.deadline_s)
        if refusal := reading.refusal_of(reply.status, reply.error, reply.retry_after):
            if (on_chain := reading.nonce_on_chain(refusal.text)) is not None:
                self._corrected_nonces = {signed.nonce: on_chain}
            return refusal
        if reply.is_success:
            self._reader.note("transaction: unreadable", reply.body)
        text = "the relayer's reply names no transaction" if reply.is_success else reply.error
        return Unanswered(text, signed.nonce, signed.deadline_s)

    # Reads

    async def status(self, transaction_id: str) -> Status:
        """A transaction that the relayer does not know has no state, since that proves nothing."""
        reply = await self._ask_relayer(f"/v1/account/transactions/{quote(transaction_id, safe='')}")
        if isinstance(reply, _NoReply) or not reply.is_success:
            return Status(None, error=reply.error)
        return reading.status_of(self._reader, reply.body)

    async def nonce(self) -> int | None:
        """The nonce of the wallet's next transaction, or None if it cannot be read."""
        nonce = await self._read_nonce()
        return None if isinstance(nonce, NotSent) else nonce

    async def _read_nonce(self) -> int | NotSent:
        if (kind := self._sdk.transaction_type) is None:
            return NotSent("unavailable", "the relayer does not serve a plain address")
        path = "/relay-payload" if kind == "PROXY" else "/v1/account/transactions/params"
        reply = await self._ask_relayer(path, {"address": self._sdk.signer, "type": kind})
        if isinstance(reply, _Reply):
            if reply.is_success and (nonce := reading.nonce_of(reply.body)) is not None:
                return self._corrected_nonces.get(nonce, nonce)
            if refusal := reading.refusal_of(reply.status, reply.error, reply.retry_after):
                return refusal
        return NotSent("unreachable", f"cannot read the wallet's nonce: {reply.error}", reading.RETRY_SECS)

    async def accepts_key(self) -> bool | None:
        """Whether the relayer knows our key, or None if it does not say."""
        reply = await self._ask_relayer("/relayer/api/keys")
        if isinstance(reply, _NoReply):
            return None
        return False if reply.status in (401, 403) else reply.is_success or None

    async def balances(self, tokens: Sequence[str]) -> Balances | None:
        """The cash and these tokens' shares on chain, or None if any of them cannot be read."""
        contracts = self._sdk.contracts
        try:
            reads = await self.rpc.read([contracts.cash_balance(), *map(contracts.share_balance, tokens)])
        except RpcError as error:
            log.sparingly("cannot read the wallet on chain", reason=str(error))
            return None
        cash, *shares = (Decimal(millionths) / 10**6 for millionths in reads.numbers)
        return Balances(cash, dict(zip(tokens, shares, strict=True)), reads.block_time_s)

    async def activity(self, since_s: int) -> list[Activity] | None:
        """The merges, splits and redemptions from this Unix second on, oldest first. None if a page cannot be read."""
        query = {
            "user": self._sdk.wallet,
            "type": ",".join(reading.ACTIVITY_KINDS),
            "start": str(max(since_s, 1)),  # 0 could be taken for the default window
            "sort_direction": "ASC",
            "limit": str(ACTIVITY_PAGE),
        }
        found: list[Activity] = []
        for _ in range(MAX_ACTIVITY_PAGES):
            reply = await self._get(f"{self._hosts.data_url}/v2/activity", query, {})
            page = reply.body if isinstance(reply, _Reply) and reply.is_success else None
            if not isinstance(page, dict) or not isinstance(page.get("data"), list):
                log.sparingly("cannot read the wallet's activity", reason=reply.error)
                return None
            found += filter(None, (reading.activity_of(self._reader, row) for row in page["data"]))
            pagination = page.get("pagination")
            cursor = pagination.get("next_cursor") if isinstance(pagination, dict) else None
            if not cursor:
                return found
            if str(cursor) == query.get("cursor"):
                break
            query["cursor"] = str(cursor)
        log.sparingly("cannot read the wallet's activity", reason="its pages do not end")
        return None

    async def _ask_relayer(self, path: str, query: Mapping[str, str] | None = None) -> _Reply | _NoReply:
        return await self._get(self._hosts.relayer_url + path, query, self._credentials)

    async def _get(self, url: str, query: Mapping[str, str] | None, headers: Mapping[str, str]) -> _Reply | _NoReply:
        """It follows no redirect, which would give the key to another host."""
        timeout = aiohttp.ClientTimeout(total=READ_SECS)
        return await _reply_to(
            self._http.get(url, params=query, headers=headers, allow_redirects=False, timeout=timeout)
        )


async def _reply_to(request: AbstractAsyncContextManager[aiohttp.ClientResponse]) -> _Reply | _NoReply:
    try:
        async with request as response:
            content = await response.read()
    except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
        return _NoReply(_cause(error), may_have_arrived=False)
    except (aiohttp.ClientError, OSError) as error:
        return _NoReply(_cause(error), may_have_arrived=True)
    try:
        body = decode_json(content)
    except (ValueError, RecursionError):
        body = None if response.status < 300 else {"error": content[:200].decode(errors="replace")}
    in_body = body.get("retry_after_seconds") if isinstance(body, dict) else None
    retry_after = decimal_of(response.headers.get("Retry-After")) or decimal_of(in_body)
    return _Reply(response.status, body, float(retry_after) if retry_after else None)


def _cause(error: Exception) -> str:
    return redact(str(error) or type(error).__name__)[:200]
