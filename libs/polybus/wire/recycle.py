"""The request and reply on `pm.v1.ctl.recycle`."""

from msgspec import Struct


class RecycleRequest(Struct, forbid_unknown_fields=True):
    shard: int | None = None
    """Null asks for every shard."""


class Recycling(Struct, tag="recycling"):
    """These shards' sockets will be replaced, one at a time and without loss."""

    shards: list[int]
