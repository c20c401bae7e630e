"""One connection to NATS, for services and for the client."""
