"""On PYTHONPATH, makes a process refuse and record any look-up or connection that would leave loopback."""

import importlib.util
import ipaddress
import os
import sys

VARIABLE = "LEFT_LOOPBACK_FILE"


def check(host):
    if not (path := os.environ.get(VARIABLE)):
        return
    host = host.decode() if isinstance(host, bytes) else host
    try:
        local = host in (None, "", "localhost") or ipaddress.ip_address(host).is_loopback
    except ValueError:
        local = False
    if not local:
        with open(path, "a") as file:
            print(host, file=file)
        raise PermissionError(f"{host} is not on loopback")


def audit(event, arguments):
    if event in ("socket.getaddrinfo", "socket.gethostbyname"):
        check(arguments[0])
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        check(arguments[1][0])


def guard_uvloop(uvloop):
    """It resolves and connects in C, where there are no audit events."""

    class Loop(uvloop.Loop):
        async def getaddrinfo(self, host, *args, **options):
            check(host)
            return await super().getaddrinfo(host, *args, **options)

        async def create_connection(self, factory, host=None, *args, **options):
            check(host)
            return await super().create_connection(factory, host, *args, **options)

        async def sock_connect(self, sock, address):
            check(address[0] if isinstance(address, tuple) else None)
            return await super().sock_connect(sock, address)

    uvloop.Loop = Loop


sys.addaudithook(audit)
if importlib.util.find_spec("uvloop"):
    guard_uvloop(importlib.import_module("uvloop"))
