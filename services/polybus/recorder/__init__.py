"""The recorder: writes the feed to disk."""
