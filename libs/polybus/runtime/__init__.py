"""What every service uses: configuration, logs, the bus, HTTP and membership."""
