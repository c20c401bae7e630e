"""The ids of orders that the ledger no longer holds, in a few bytes each."""

from hashlib import blake2b
from typing import Final

from msgspec import Struct

GENERATION: Final = 100_000


def digest(content: bytes) -> bytes:
    return blake2b(content, digest_size=8).digest()


class RetiredIds(Struct):
    """Remembers at least the last `GENERATION` ids, and at most twice as many.

    The digests that begin with the same byte are joined in one buffer, so that a search reads only a few kilobytes.
    """

    newer: dict[int, bytearray] = {}
    older: dict[int, bytearray] = {}
    count: int = 0
    """Of the newer ones."""

    def add(self, id_digest: bytes) -> None:
        if self.count >= GENERATION:
            self.older, self.newer, self.count = self.newer, {}, 0
        self.newer.setdefault(id_digest[0], bytearray()).extend(id_digest)
        self.count += 1

    def __contains__(self, id_digest: bytes) -> bool:
        return any(id_digest in generation.get(id_digest[0], b"") for generation in (self.newer, self.older))
