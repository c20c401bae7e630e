"""The built-in strategies as accounts: each opportunity is sized, placed as a batch, and repaired if it must be."""
