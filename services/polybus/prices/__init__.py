"""Holds the socket for reference prices, and publishes them."""
