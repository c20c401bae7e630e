"""The routes for splits, merges and redemptions: the relayer, the chain's RPC and the Data API's activity."""

from collections.abc import Mapping
from decimal import Decimal
from typing import Any, Literal

import msgspec

from polybus.sim import http
from polybus.sim.catalogue import SimCatalogue
from polybus.sim.chain import Holdings, SimChain
from polybus.sim.faults import Faults, Kind
from polybus.sim.http import Reply
from polybus.sim.orders import OrderEngine
from polybus.sim.relayer import SimRelayer
from polybus.sim.requests import MALFORMED, Request, Respond, refusal_reply, route_with_faults
from polybus.sim.timeline import Timeline
from polybus.sim.wallets import Json, OrderRefused, SimWallet

CHAIN_ID = 137
MAX_ACTIVITY_PAGE = 1000


class _Call(msgspec.Struct):
    target: str
    value: Literal["0"]
    data: str


class _Batch(msgspec.Struct, rename="camel"):
    deposit_wallet: str
    deadline: str
    calls: list[_Call]


class _Submission(msgspec.Struct, rename="camel"):
    type: Literal["WALLET"]
    to: str
    nonce: str
    signature: str
    deposit_wallet_params: _Batch
    signer: str = msgspec.field(name="from")


class RelayerApi:
    """Any text is a relayer key, for the address that comes with it."""

    def __init__(
        self,
        timeline: Timeline,
        catalogue: SimCatalogue,
        orders: OrderEngine,
        chain: SimChain,
        relayer: SimRelayer,
        faults: Faults,
    ) -> None:
        self._timeline, self._catalogue, self._orders = timeline, catalogue, orders
        self._chain, self._relayer, self._faults = chain, relayer, faults

    def handle(self, request: Request, respond: Respond) -> None:
        """`respond` is called once, now or later."""
        route_with_faults(self._timeline, self._faults, _fault_kind(request), self._route, request, respond)

    def _route(self, request: Request, respond: Respond) -> None:
        try:
            reply = self._answer(request)
        except OrderRefused as refusal:
            reply = refusal_reply(refusal)
        except MALFORMED:
            reply = http.error(400, "invalid payload")
        respond(reply)

    def _answer(self, request: Request) -> Reply:
        match request.method, request.path.strip("/").split("/"):
            case "POST", ["relayer", "submit"]:
                return http.ok(self._submit(request))
            case "GET", ["relayer", "v1", "account", "transactions", "params"]:
                signer = request.query["address"]
                return http.ok({"address": signer, "nonce": str(self._relayer.nonce(self._wallet_of(signer)))})
            case "GET", ["relayer", "v1", "account", "transactions", name]:
                return http.ok(self._relayer.status_row(name))
            case "GET", ["relayer", "relayer", "api", "keys"]:
                address = self._key_address(request)
                return http.ok([{"apiKey": request.headers["RELAYER_API_KEY"], "address": address}])
            case "GET", ["data-api", "v2", "activity"]:
                return http.ok(self._activity(request.query))
            case "POST", ["rpc"]:
                asked = msgspec.json.decode(request.body, type=Json | list[Json])
                return http.ok(list(map(self._rpc, asked)) if isinstance(asked, list) else self._rpc(asked))
        raise OrderRefused(404, "not found")

    # The relayer

    def _key_address(self, request: Request) -> str:
        key, address = (request.headers.get(name) for name in ("RELAYER_API_KEY", "RELAYER_API_KEY_ADDRESS"))
        if not key or not address or self._faults.trigger("bad_relayer_key"):
            raise OrderRefused(401, "invalid authorization")
        return address

    def _wallet_of(self, signer: str) -> SimWallet:
        from polybus.sim import signatures

        return self._orders.wallet(signatures.deposit_wallet(signer))

    def _submit(self, request: Request) -> Json:
        from polybus.sim import calldata, signatures

        address = self._key_address(request)
        submission = msgspec.json.decode(request.body, type=_Submission)
        if address.lower() != submission.signer.lower():
            raise OrderRefused(401, "invalid authorization")
        batch, wallet = submission.deposit_wallet_params, self._wallet_of(submission.signer)
        if (submission.to, batch.deposit_wallet) != (signatures.WALLET_FACTORY, wallet.address) or not batch.calls:
            raise OrderRefused(400, "invalid payload")
        nonce, deadline_s = int(submission.nonce), int(batch.deadline)
        signed = [(call.target, call.data) for call in batch.calls]
        signer = signatures.batch_signer(wallet.address, nonce, deadline_s, signed, submission.signature)
        if signer != submission.signer:
            raise OrderRefused(400, "invalid signature")
        try:
            calls = [calldata.read_call(self._catalogue, call.target, call.data) for call in batch.calls]
        except ValueError as problem:
            raise OrderRefused(400, f"invalid payload: {problem}") from None
        return self._relayer.accepted_row(self._relayer.submit(wallet, calls, nonce, deadline_s))

    # The Data API

    def _activity(self, query: Mapping[str, str]) -> Json:
        wallet = self._orders.wallets.get(query["user"].lower())
        rows = self._chain.activity_rows(wallet, int(query.get("start", 0))) if wallet else []
        if "type" in query:
            rows = [row for row in rows if row["type"] in query["type"].split(",")]
        if query.get("sort_direction") != "ASC":
            rows.reverse()
        start = int(query.get("cursor", 0))
        end = start + min(max(int(query.get("limit", 100)), 1), MAX_ACTIVITY_PAGE)
        has_more = end < len(rows)
        pagination = {"has_more": has_more, "next_cursor": str(end) if has_more else None}
        return {"data": rows[start:end], "pagination": pagination}

    # The RPC

    def _rpc(self, asked: Json) -> Json:
        envelope = {"jsonrpc": "2.0", "id": asked.get("id")}
        if self._faults.trigger_variant("rpc_error", ["node_error"]):
            return envelope | {"error": {"code": -32005, "message": "simulated failure"}}
        try:
            return envelope | {"result": self._rpc_result(asked["method"], asked["params"])}
        except ValueError as problem:
            return envelope | {"error": {"code": 3, "message": f"execution reverted: {problem}"}}

    def _rpc_result(self, method: str, params: list[Any]) -> object:
        """A block's number is its time in milliseconds. Whichever block a call names, it reads the newest."""
        from polybus.sim import calldata

        block_ms = self._chain.block_ms
        match method, params:
            case "eth_chainId", _:
                return hex(CHAIN_ID)
            case "eth_getBlockByNumber", _:
                return {"number": hex(block_ms), "timestamp": hex(block_ms // 1000)}
            case "eth_call", [{"to": str(target), "data": str(data)}, *_]:
                return calldata.answer_read(self._catalogue, self._orders.balances, self._holdings, target, data)
        raise ValueError(f"the simulator does not serve {method}")

    def _holdings(self, address: str) -> Holdings:
        wallet = self._orders.wallets.get(address.lower())
        return self._chain.holdings(wallet) if wallet else Holdings(Decimal(0), {}, self._chain.block_ms)


def _fault_kind(request: Request) -> Kind:
    if request.path.startswith("/rpc"):
        return "rpc_error"
    if request.path.startswith("/data-api/"):
        return "activity_error"
    return "relayer_error" if request.method == "POST" else "relayer_read_error"
