"""The image's health check: exits 0 if the service is alive and ready, and otherwise prints why not.

It runs every few seconds in every container, and importing `urllib` would take most of its time.
"""

import os
import socket
import sys


def problem(port: int, path: str) -> str | None:
    try:
        with socket.create_connection(("127.0.0.1", port), timeout=2) as connection:
            connection.sendall(f"GET {path} HTTP/1.0\r\n\r\n".encode())
            head, _, body = connection.makefile("rb").read().partition(b"\r\n\r\n")
    except OSError as error:
        return f"{path}: {error}"
    return None if head.split()[1:2] == [b"200"] else f"{path}: {body.decode().strip()}"


if __name__ == "__main__":
    port = int(os.environ["POLYBUS_HTTP__PORT"])
    sys.exit(problem(port, "/healthz") or problem(port, "/readyz"))
