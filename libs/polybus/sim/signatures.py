"""Checks the signatures on API keys, orders and transactions. It needs the `live` extra, and is imported late."""

from typing import Any

from eth_account import Account
from eth_account.messages import SignableMessage, encode_typed_data
from eth_utils.crypto import keccak
from polymarket._internal.environment import PRODUCTION_CONFIG
from polymarket._internal.wallet import derive_beacon_deposit_wallet_address

CHAIN = PRODUCTION_CONFIG.chain_id
EXCHANGES = (PRODUCTION_CONFIG.standard_exchange, PRODUCTION_CONFIG.neg_risk_exchange, PRODUCTION_CONFIG.exchange_v3)
WALLET_FACTORY = PRODUCTION_CONFIG.wallet_derivation.deposit_wallet_factory
_V2_ZERO_BITS = (2**64 - 1) << 40


def _fields(text: str) -> list[dict[str, str]]:
    return [dict(zip(("type", "name"), each.split(), strict=True)) for each in text.split(",")]


_AUTH = _fields("address address, string timestamp, uint256 nonce, string message")
_ORDER = _fields(
    "uint256 salt, address maker, address signer, uint256 tokenId, uint256 makerAmount, uint256 takerAmount,"
    " uint8 side, uint8 signatureType, uint256 timestamp, bytes32 metadata, bytes32 builder"
)
_WRAPPER = _fields(
    "Order contents, string name, string version, uint256 chainId, address verifyingContract, bytes32 salt"
)
_BATCH = _fields("address wallet, uint256 nonce, uint256 deadline, Call[] calls")
_CALL = _fields("address target, uint256 value, bytes data")


def deposit_wallet(signer: str) -> str:
    return derive_beacon_deposit_wallet_address(signer, PRODUCTION_CONFIG.wallet_derivation)


def auth_signer(address: str, timestamp: str, nonce: int, signature: str) -> str | None:
    domain = {"name": "ClobAuthDomain", "version": "1", "chainId": CHAIN}
    words = "This message attests that I control the given wallet"
    message = {"address": address, "timestamp": timestamp, "nonce": nonce, "message": words}
    return _recover(encode_typed_data(domain, {"ClobAuth": _AUTH}, message), bytes.fromhex(signature[2:]))


def order_signer(order: dict[str, Any], *, neg_risk: bool) -> tuple[str, str | None]:
    """The hash of a Deposit Wallet's order, and the address that signed it for the wallet."""
    message = {each["name"]: order[each["name"]] for each in _ORDER} | {"side": int(order["side"] == "SELL")}
    v2 = not int(order["tokenId"]) & _V2_ZERO_BITS
    domain = {"name": "Polymarket CTF Exchange", "version": "3" if v2 else "2", "chainId": CHAIN}
    domain["verifyingContract"] = EXCHANGES[2 if v2 else neg_risk]
    plain = encode_typed_data(domain, {"Order": _ORDER}, message)
    wrapper = {"contents": message, "name": "DepositWallet", "version": "1", "chainId": CHAIN}
    wrapper |= {"verifyingContract": order["signer"], "salt": bytes(32)}
    wrapped = encode_typed_data(domain, {"TypedDataSign": _WRAPPER, "Order": _ORDER}, wrapper)
    signature = bytes.fromhex(order["signature"][2:])
    signer = _recover(wrapped, signature[:65]) if signature[65:129] == plain.header + plain.body else None
    return "0x" + keccak(b"\x19\x01" + plain.header + plain.body).hex(), signer


def batch_signer(wallet: str, nonce: int, deadline_s: int, calls: list[tuple[str, str]], signature: str) -> str | None:
    """The address that signed a Deposit Wallet's transaction. A call is a contract's address and the data for it."""
    domain = {"name": "DepositWallet", "version": "1", "chainId": CHAIN, "verifyingContract": wallet}
    listed = [{"target": target, "value": 0, "data": bytes.fromhex(data[2:])} for target, data in calls]
    message = {"wallet": wallet, "nonce": nonce, "deadline": deadline_s, "calls": listed}
    return _recover(encode_typed_data(domain, {"Batch": _BATCH, "Call": _CALL}, message), bytes.fromhex(signature[2:]))


def _recover(message: SignableMessage, signature: bytes) -> str | None:
    try:
        return str(Account.recover_message(message, signature=signature))
    except Exception:  # each backend has its own for a malformed signature
        return None
