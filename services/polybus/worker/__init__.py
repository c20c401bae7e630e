"""Keeps books, verifies and publishes them, and runs strategies and handlers."""
