"""The `polybus` command."""
