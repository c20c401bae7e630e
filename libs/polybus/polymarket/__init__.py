"""Everything that polybus knows about Polymarket."""
