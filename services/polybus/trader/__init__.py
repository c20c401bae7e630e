"""Runs the paper and live trading engines for bots and strategies, and stores their journals."""
