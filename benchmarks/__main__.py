"""`make bench`: the feed and the backtest beside NautilusTrader. docs/reference/performance.md lists the others."""

from benchmarks import backtest, feed

if __name__ == "__main__":
    succeeded, peer_python = feed.main()
    print()
    raise SystemExit(not (backtest.compare(peer_python) and succeeded))
