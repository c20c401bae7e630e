"""Holds the shards' sockets, merges their copies into one stream for each market, and publishes trades."""
