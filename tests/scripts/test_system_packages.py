"""The set-up script, on a path that holds only stand-ins which note how they were called."""

import subprocess

import pytest

from tests.support.cluster import ROOT


@pytest.fixture
def install(tmp_path):
    def install(programs, *packages):
        (log := tmp_path / "calls").touch()
        for name, body in programs.items():
            (tmp_path / name).write_text(f'#!/bin/sh\necho "{name} $*" >> {log}\n{body}\n')
            (tmp_path / name).chmod(0o755)
        argv = ["/bin/sh", str(ROOT / "scripts/system-packages.sh"), *packages]
        done = subprocess.run(argv, env={"PATH": str(tmp_path), "SBIN_PATH": ""}, capture_output=True, text=True)
        return done, log.read_text().splitlines()

    return install


APT = {"apt-get": "", "env": "", "dpkg": "exit 1", "id": "echo 0"}


def test_nothing_is_done_when_nothing_is_missing(install):
    done, calls = install({**APT, "redis-server": ""}, "redis-server")
    assert (done.returncode, done.stdout, calls) == (0, "", [])


def test_root_installs_what_is_missing_and_stops_only_the_services_that_this_started(install):
    done, calls = install({**APT, "sudo": "", "systemctl": "", "redis-server": ""}, "nats-server", "redis-server")
    assert done.returncode == 0
    assert any(call.endswith("apt-get install -y -qq --no-install-recommends nats-server") for call in calls)
    assert [call for call in calls if "disable" in call or "sudo" in call] == [
        "systemctl disable --now --quiet nats-server"
    ]


def test_a_user_goes_through_sudo(install):
    _, calls = install({**APT, "id": "echo 1000", "sudo": ""}, "nats-server")
    assert any(call.startswith("sudo") and call.endswith("nats-server") for call in calls)


def test_brew_has_its_own_names(install):
    _, calls = install({"brew": ""}, "nats-server", "redis-server")
    assert calls == ["brew install nats-server", "brew install redis"]


@pytest.mark.parametrize("programs", [{}, {**APT, "id": "echo 1000"}, {**APT, "env": "exit 100"}])
def test_otherwise_it_says_what_to_install(install, programs):
    done, _ = install(programs, "nats-server", "redis-server")
    assert done.returncode == 1 and done.stderr.endswith("run make again: nats-server redis-server\n")
