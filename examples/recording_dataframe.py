"""Load a recording into dataframes, and summarise each outcome's trades and spread.

    python examples/recording_dataframe.py recordings/

It needs `polybus[research]`, and no broker.
"""

import sys

import polars as pl

from polybus.recording import Recording

paths = sys.argv[1:] or ["recordings"]
recording = Recording(*paths)
trades = recording.trades()
tops = recording.tops()
gaps = recording.table("gaps")

# Prices and sizes are decimal columns, so these sums and differences are exact.
outcome = ["market", "outcome"]
volume = trades.group_by(outcome).agg(trades=pl.len(), shares=pl.col("size").sum())
spread = tops.group_by(outcome).agg(widest_spread=(pl.col("ask") - pl.col("bid")).max())
names = recording.markets().select("market", "slug")
holes = gaps.group_by("market").agg(gaps=pl.len())

summary = volume.join(spread, on=outcome).join(names, on="market").join(holes, on="market", how="left")
for row in summary.drop("market").fill_null(0).sort("slug", "outcome").iter_rows(named=True):
    # The venue chooses slugs and outcomes, and `!a` keeps them from driving the terminal.
    name = f"{row['slug']!a} {row['outcome']!a}"
    traded = f"{row['trades']} trades, {row['shares']} shares"
    print(f"{name}: {traded}, spread up to {row['widest_spread']}, {row['gaps']} gaps")
