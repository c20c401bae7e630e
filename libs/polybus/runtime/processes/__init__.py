"""Child processes: starting them, ending them for certain, and keeping secrets from them."""
