"""Books from the CLOB's REST interface."""

from collections.abc import Sequence

import msgspec
from aiohttp import ClientSession

from polybus.exchange.stream import BadEvent


class _Book(msgspec.Struct):
    asset_id: str


_array = msgspec.json.Decoder(list[msgspec.Raw]).decode
_book = msgspec.json.Decoder(_Book).decode


async def fetch_books(http: ClientSession, api_url: str, tokens: Sequence[str]) -> dict[str, bytes]:
    async with http.post(f"{api_url}/books", json=[{"token_id": token} for token in tokens]) as response:
        response.raise_for_status()
        return split_books(await response.read())


def split_books(body: bytes) -> dict[str, bytes]:
    """The levels stay unread, so that the caller can read them a few books at a time."""
    try:
        return {_book(raw).asset_id: bytes(raw) for raw in _array(body)}
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise BadEvent(f"cannot read the answer to POST /books: {error}") from None
