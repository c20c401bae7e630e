"""Printing, so that the venue's text stays text."""

import sys


def plain(text: object) -> str:
    """Spell out whatever could drive a terminal or reorder a line: escapes, line breaks, direction marks."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in str(text))


def print_json(value: object) -> None:
    """One line. It is ASCII, because a terminal obeys some control characters that JSON lets through."""
    import json

    import msgspec

    sys.stdout.write(json.dumps(msgspec.to_builtins(value), separators=(",", ":")) + "\n")
    sys.stdout.flush()
