"""Real orders. `tracker` decides, without I/O, on what `reading` makes of the venue's replies and events.

`executor` carries out its requests through `clob`. The official SDK, in `sdk`, logs in and signs.
`relayer` merges, splits and redeems.
"""
