"""Real NATS and Redis servers on loopback."""

import os
import shutil
import socket
import subprocess
import time


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def program(name):
    found = shutil.which(name, path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
    assert found, f"{name} is not installed; `make test` installs it"
    return found


class Server:
    """Can be killed and started again on the same port."""

    def __init__(self, scheme, port, argv):
        self.port, self.argv = port, argv
        self.url = f"{scheme}://127.0.0.1:{port}"
        self.process = None

    def start(self):
        self.process = subprocess.Popen(self.argv, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        deadline = time.monotonic() + 30
        while self.process.poll() is None and time.monotonic() < deadline:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", self.port)) == 0:
                    return self
            time.sleep(0.01)
        raise AssertionError(f"{self.argv} did not start")

    def kill(self):
        self.process.kill()
        self.process.wait()

    __enter__ = start

    def __exit__(self, *exc):
        self.kill()


def nats_server(*extra):
    port = free_port()
    return Server("nats", port, [program("nats-server"), "-a", "127.0.0.1", "-p", str(port), *extra])


def redis_server(*extra):
    port = free_port()
    argv = [program("redis-server"), "--bind", "127.0.0.1", "--port", str(port), "--save", "", *extra]
    return Server("redis", port, argv)
