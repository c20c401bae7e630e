"""Stand-ins for the images that users pull, made from Debian's packages so that no image registry is needed.

Each has the paths, user and entry point of the real image, as far as the compose files rely on them.
"""

import hashlib
import re
import subprocess
import sys
import tempfile
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.cluster import ROOT
from tests.support.servers import program

CONSTRAINTS = ROOT / "constraints.txt"
REPOSITORY = "polybus-stand-in"
SUITE, PYTHON = "bookworm", "3.11"
PACKAGES = "python3-pip,python-is-python3,busybox,nats-server,redis-server"
UNUSED = ("./dev/*", "./var/*/apt", "./var/lib/dpkg", *(f"./usr/share/{name}" for name in ("doc", "man", "locale")))

# Run inside the new system. Prometheus is only unpacked: it depends on 200 MB of scripts for its web pages.
FINISH = """
cd /tmp && apt-get update && apt-get download prometheus prometheus-alertmanager
for package in *.deb; do dpkg-deb --extract $package unpacked; done
cp -a unpacked/usr / && rm -r unpacked *.deb
install -d -o redis /data && install -d -o nobody /prometheus /alertmanager
ln -s prometheus-alertmanager /bin/alertmanager && ln -s busybox /bin/wget
"""
ENVIRONMENT = (
    "ENV PATH=/usr/local/bin:/usr/sbin:/usr/bin PIP_BREAK_SYSTEM_PACKAGES=1 PIP_NO_INDEX=1 PIP_FIND_LINKS=/wheels"
)


def run(*argv, **options):
    done = subprocess.run(argv, capture_output=True, text=True, **options)
    assert done.returncode == 0, f"{argv} failed:\n{done.stdout[-3000:]}{done.stderr[-3000:]}"
    return done.stdout


def stand_ins():
    """The compose variables that name the images. Those that the engine lacks are built."""
    with ThreadPoolExecutor() as pool:
        pins = [_requirements(), CONSTRAINTS.read_text()]
        wheels = pool.submit(_derive, "wheels", "scratch", ["COPY . /wheels"], pins, _fetch_wheels)
        base = _ensure("debian", [SUITE, PACKAGES, UNUSED, FINISH, ENVIRONMENT], _bootstrap)
        monitor = _derive("monitor", base, ["USER nobody", 'ENTRYPOINT ["/bin/prometheus"]'])
    python = _derive("python", base, [f"COPY --from={wheels.result()} /wheels /wheels"])
    images = {"NATS": base, "REDIS": base, "PROMETHEUS": monitor, "ALERTMANAGER": monitor, "PYTHON": python}
    return {f"{name}_IMAGE": tag for name, tag in images.items()}


def _ensure(name, recipe, build):
    """The tag holds a digest of the recipe, so an image is reused exactly as long as that stays the same."""
    tag = f"{REPOSITORY}:{name}-{hashlib.sha256(repr(recipe).encode()).hexdigest()[:12]}"
    if not run("docker", "images", "--quiet", tag):
        # /tmp is often mounted without devices, which the new system needs.
        with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
            build(tag, Path(folder))
    return tag


def _bootstrap(tag, folder):
    run(program("mmdebstrap"), "--variant=apt", f"--include={PACKAGES}", SUITE, folder / "root")
    run(program("chroot"), folder / "root", "sh", "-ec", FINISH)
    run("tar", *(f"--exclude={path}" for path in UNUSED), "-C", folder / "root", "-cf", folder / "root.tar", ".")
    run("docker", "import", "--change", ENVIRONMENT, folder / "root.tar", tag)


def _derive(name, base, steps, inputs=(), fill_context=None):
    def build(tag, folder):
        if fill_context:
            fill_context(folder)
        (folder / "Dockerfile").write_text("\n".join([f"FROM {base}", *steps]))
        run("docker", "build", "--network=none", "--tag", tag, folder)

    return _ensure(name, [base, steps, inputs], build)


def _requirements():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    package = project["project"]
    ours = [*project["build-system"]["requires"], *package["dependencies"], *package["optional-dependencies"]["nkeys"]]
    # pip judges markers by its own interpreter, and Debian's is old enough for redis to need this.
    return [*ours, *re.findall(r"async-timeout==\S+", CONSTRAINTS.read_text())]


def _fetch_wheels(folder):
    """On the host, because a build may lack its proxy, certificates or DNS."""
    with tempfile.TemporaryDirectory() as venv:
        run(sys.executable, "-m", "venv", venv)  # an environment made by uv has no pip
        pip, pins = f"{venv}/bin/pip", f"--constraint={CONSTRAINTS}"
        run(pip, "wheel", pins, "--no-deps", "--wheel-dir", folder, "nkeys")  # it is published only as source
        for_debian = f"--python-version={PYTHON}", "--only-binary=:all:", f"--find-links={folder}"
        run(pip, "download", pins, *for_debian, "--dest", folder, *_requirements())


if __name__ == "__main__":
    print(*stand_ins().values(), sep="\n")
