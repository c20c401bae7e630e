"""`doctor` and `smoke`."""
