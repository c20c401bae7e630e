"""The public surface: subjects and the messages that travel on them."""
