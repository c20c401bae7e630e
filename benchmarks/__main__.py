"""`make bench`: the feed beside NautilusTrader, then the backtest. docs/reference/performance.md lists the others."""

from benchmarks import backtest, feed

if __name__ == "__main__":
    succeeded = feed.main()
    print()
    raise SystemExit(not (backtest.compare() and succeeded))
