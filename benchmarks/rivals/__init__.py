"""Runs other Polymarket libraries, each installed in an environment of its own."""

import json
import subprocess
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]
CACHE = Path.home() / ".cache" / "polybus"


def requirements(name: str, python: str) -> list[str]:
    if name == "official":
        return ["polymarket-client==0.14.0"]
    if subprocess.run([python, "-c", "import sys; sys.exit(sys.version_info >= (3, 12))"]).returncode:
        return ["nautilus_trader[polymarket]==1.231.0"]
    return ["nautilus_trader==1.221.0", "py-clob-client==0.28.0"]  # the last for Python 3.11


def run(name: str, python: str, frames: Path) -> dict[str, Any]:
    """What one pass printed, and the `version` that ran."""
    wanted = requirements(name, python)
    version = wanted[0].rpartition("==")[2]
    home = CACHE / f"{name}-{version}"
    if not (home / "installed").exists():
        print(f"installing {' '.join(wanted)} in {home}", flush=True)
        subprocess.run([python, "-m", "venv", home], check=True)
        subprocess.run([home / "bin/python", "-m", "pip", "install", "--quiet", *wanted], check=True)
        (home / "installed").touch()
    argv = [home / "bin/python", "-m", f"benchmarks.rivals.{name}", frames]
    return {"version": version} | json.loads(subprocess.run(argv, cwd=ROOT, check=True, stdout=subprocess.PIPE).stdout)
