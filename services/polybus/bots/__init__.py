"""Runs the configured bots, each in a process of its own."""
