"""Reads the chain through a node's JSON-RPC. It never sends a transaction."""

import asyncio
import re
from collections.abc import Sequence
from typing import Any, Final, NamedTuple

import aiohttp

from polybus.polymarket.trading.reading import decode_json
from polybus.runtime.log import redact

REQUEST_SECS: Final = 10
READS_AT_ONCE: Final = 5
_NUMBER = re.compile(r"0x[0-9a-fA-F]{1,64}")


class RpcError(Exception):
    """The node did not answer, or its answer cannot be read."""


class BlockReads(NamedTuple):
    numbers: list[int]
    block_time_s: int


class Rpc:
    def __init__(self, url: str, http: aiohttp.ClientSession) -> None:
        self.url, self._http = url, http

    async def read(self, calls: Sequence[tuple[str, str]]) -> BlockReads:
        """Call each contract with its data. All read the same block, so that no transaction falls between two.

        They are separate requests, since public nodes limit the size of a batch. Raises `RpcError`.
        """
        block = await self._ask("eth_getBlockByNumber", "latest", False)
        if not isinstance(block, dict):
            raise RpcError("the node has no newest block")
        number, time_s = hex(_number(block.get("number"))), _number(block.get("timestamp"))
        numbers: list[int] = []
        for start in range(0, len(calls), READS_AT_ONCE):
            some = calls[start : start + READS_AT_ONCE]
            asked = (self._ask("eth_call", {"to": to, "data": data}, number) for to, data in some)
            for result in await asyncio.gather(*asked, return_exceptions=True):
                if isinstance(result, BaseException):
                    raise result
                numbers.append(_number(result))
        return BlockReads(numbers, time_s)

    async def _ask(self, method: str, *params: object) -> Any:
        request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        timeout = aiohttp.ClientTimeout(total=REQUEST_SECS)
        try:
            async with self._http.post(self.url, json=request, timeout=timeout, raise_for_status=True) as response:
                reply = decode_json(await response.read())
        except (aiohttp.ClientError, OSError, ValueError, RecursionError) as error:
            raise RpcError(redact(str(error) or type(error).__name__)[:200]) from None
        if not isinstance(reply, dict) or reply.get("error") or "result" not in reply:
            raise RpcError(f"{method} failed: {reply!a}"[:200])
        return reply["result"]


def _number(text: object) -> int:
    """A bare `0x` is what a missing contract gives, and is not zero."""
    if not isinstance(text, str) or not _NUMBER.fullmatch(text):
        raise RpcError(f"the node gave {text!a:.80} for a number")
    return int(text, 16)
