"""What every service stands on: configuration, logs, the bus, HTTP, membership."""
