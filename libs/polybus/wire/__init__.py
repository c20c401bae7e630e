"""The public subjects, and the types of their messages. Every other package builds on it.

`subjects` names the feed's subjects. `books`, `market` and `prices` have the feed's messages, whose prices and sizes
are strings, and `accounts` has those of trading.
"""
