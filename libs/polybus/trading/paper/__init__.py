"""Paper trading: an executor that fills orders against live or recorded books."""
