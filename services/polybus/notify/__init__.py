"""Tells people what needs their attention, through Apprise."""
