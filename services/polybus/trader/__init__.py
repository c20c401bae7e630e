"""Checks risk, trades on paper and keeps the ledger."""
