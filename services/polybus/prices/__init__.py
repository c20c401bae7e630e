"""The service that holds the socket for reference prices."""
