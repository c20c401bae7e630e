"""Load a recording into dataframes, and summarise each outcome's trades and spread.

    python examples/recording_dataframe.py recordings/

It needs `polars` and `polybus[parquet]`, and no broker.
"""

import sys
import tempfile
from pathlib import Path

import polars as pl

from polybus.recording import Recording
from polybus.recording.export import export

recording = Recording(*sys.argv[1:] or ["recordings"])
with tempfile.TemporaryDirectory() as folder:  # `polybus export` writes the same files
    files = export(recording.messages(), Path(folder), tables=["markets", "tops", "trades", "gaps"])
    markets, tops, trades, gaps = (pl.read_parquet(file) for file in files)

# Prices and sizes are decimal columns, so these sums and differences are exact.
outcome = ["market", "outcome"]
volume = trades.group_by(outcome).agg(trades=pl.len(), shares=pl.col("size").sum())
live = tops.filter(pl.col("status") == "live")
spread = live.group_by(outcome).agg(widest_spread=(pl.col("ask") - pl.col("bid")).max())
names = markets.group_by("market").agg(pl.col("slug").last())
holes = gaps.group_by("market").agg(gaps=pl.len())

summary = volume.join(spread, on=outcome).join(names, on="market").join(holes, on="market", how="left")
for row in summary.drop("market").fill_null(0).sort("slug", "outcome").iter_rows(named=True):
    # The venue chooses slugs and outcomes, and `!a` keeps them from driving the terminal.
    print(
        "{slug!a} {outcome!a}: {trades} trades, {shares} shares, spread up to {widest_spread}, {gaps} gaps".format(
            **row
        )
    )
