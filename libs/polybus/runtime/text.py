"""Text from outside, made safe to show."""


def plain(text: object) -> str:
    """Escape whatever could drive a terminal or reorder a line: escapes, line breaks, direction marks."""
    whole = str(text)
    if whole.isprintable():
        return whole
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in whole)


def plain_line(text: str, max_length: int) -> str:
    """As `plain`, and cut to `max_length` characters."""
    line = plain(text[: max_length + 1])
    return line if len(line) <= max_length else f"{line[: max_length - 3]}..."
