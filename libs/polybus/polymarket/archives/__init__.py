"""The formats in which other people have stored Polymarket's feed."""
