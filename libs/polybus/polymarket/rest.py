"""Books from the CLOB's REST interface."""

from collections.abc import Sequence

import msgspec
from aiohttp import ClientSession

from polybus.exchange.stream import BadEvent


class _Summary(msgspec.Struct):
    asset_id: str
    timestamp: int


async def book_times(http: ClientSession, api_url: str, tokens: Sequence[str]) -> dict[str, int]:
    async with http.post(f"{api_url}/books", json=[{"token_id": token} for token in tokens]) as response:
        response.raise_for_status()
        body = await response.read()
    try:
        summaries = msgspec.json.decode(body, type=list[_Summary], strict=False)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise BadEvent(f"cannot read the answer to POST /books: {error}") from None
    return {summary.asset_id: summary.timestamp for summary in summaries}
