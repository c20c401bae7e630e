"""The trading engine: accounts, orders, limits and their journal. One runs for paper, and another for live trading.

`engine.Engine` takes the requests. It appends `entries` to its journal, which `ledger.Ledger` folds into a `state`.
It knows nothing of strategies, and nothing in it depends on its mode.
"""
