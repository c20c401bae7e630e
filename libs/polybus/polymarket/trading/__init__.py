"""Real orders. `tracker` and `balances` decide, without I/O; `executor` and `sdk` talk to the venue."""
