"""Keeps the catalogue: scans it, filters and scores it, follows what users ask for, and notices closures."""
