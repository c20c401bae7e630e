"""Turns captures and archives of the venue's feed into a recording. `run.py` has the steps."""
