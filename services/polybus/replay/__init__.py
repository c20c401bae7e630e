"""Replay: publishes a recording as if it were the feed."""
