"""Decides what is subscribed and on which shard, adapts that to load, and reports health."""
