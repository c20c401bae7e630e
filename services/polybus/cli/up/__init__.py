"""`polybus up`: the whole cluster as local processes."""
