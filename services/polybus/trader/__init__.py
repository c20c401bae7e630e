"""Runs the order manager for bots and strategies, and keeps its journal."""
