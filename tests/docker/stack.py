"""The users' compose files, run on the simulator with stand-in images."""

import os
import secrets
import shutil
import subprocess
from functools import cache
from pathlib import Path

from testcontainers.compose import DockerCompose

from tests.docker.images import run
from tests.support.cluster import ROOT
from tests.support.servers import free_port

BASE, SIM, SECURE = "docker-compose.yml", "docker-compose.sim.yml", "docker-compose.secure.yml"
OVERRIDE = "tests/docker/override.yml"
COMPOSE_VERSION = "2.40.1"  # later ones cannot build without the buildx plugin
PORTS = ("NATS", "WEBSOCKET", "GATEWAY", "PROMETHEUS", "ALERTMANAGER", "SIM")


@cache
def compose_program():
    """`docker compose` if it is installed, else conda-forge's build, kept in the user's cache."""
    if subprocess.run(["docker", "compose", "version"], capture_output=True).returncode == 0:
        return ["docker", "compose"]
    prefix = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "polybus", f"compose-{COMPOSE_VERSION}")
    if not (binary := prefix / "bin/docker-compose").exists():
        assert shutil.which("micromamba"), "install Docker's compose plugin, or micromamba to have it fetched"
        shutil.rmtree(prefix, ignore_errors=True)
        run("micromamba", "create", "-y", "-p", prefix, "-c", "conda-forge", f"docker-compose={COMPOSE_VERSION}")
    return [str(binary)]


def compose_command(folder, files):
    """The shell's variables would win over the .env in `folder`, so only those that find the engine are passed on."""
    kept = [f"{name}={value}" for name, value in os.environ.items() if name.startswith(("DOCKER_", "PATH", "HOME"))]
    options = [f"--env-file={folder / '.env'}", *(f"--file={name}" for name in files)]
    return ["env", "-i", *kept, *compose_program(), *options]


class Stack(DockerCompose):
    """`folder` stands for the user's own: it holds .env, polybus.toml and certs/."""

    def __init__(self, folder, variables):
        # No Ryuk: testcontainers starts it for single containers only, and `stop` removes all that we make.
        super().__init__(ROOT, [BASE, SIM, OVERRIDE], build=True)
        self.folder, self.project = folder, f"polybus-test-{secrets.token_hex(3)}"
        self.ports = {name: free_port() for name in PORTS}
        ports = {f"{name}_PORT": port for name, port in self.ports.items()}
        values = {"CONFIG_DIR": folder, "SERVICE_IMAGE": "polybus:test", **ports, **variables}
        (folder / ".env").write_text("".join(f"{name}={value}\n" for name, value in values.items()))

    @property
    def compose_command_property(self):
        assert SIM in self.compose_file_name, "a test must never dial the real venue"
        return [*compose_command(self.folder, self.compose_file_name), f"--project-name={self.project}"]

    def compose(self, *args):
        return run(*self.compose_command_property, *args, cwd=ROOT)

    def url(self, name, scheme="http"):
        return f"{scheme}://127.0.0.1:{self.ports[name]}"

    def up(self, **counts):
        """A service that is not named goes back to its default count."""
        self.compose("up", "--detach", *(f"--scale={service}={count}" for service, count in counts.items()))

    def stop(self, down=True):
        self.compose("down", "--volumes", "--remove-orphans")
