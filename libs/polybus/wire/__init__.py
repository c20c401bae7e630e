"""The public subjects, and the types of their messages."""
