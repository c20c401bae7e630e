import os

import pytest

from tests.live.loopback.sitecustomize import VARIABLE
from tests.live.trading_rig import open_rig


@pytest.fixture(autouse=True, scope="module")
def left_loopback(tmp_path_factory):
    """Fails the module if this process or a child has tried to reach another host."""
    path = tmp_path_factory.mktemp("loopback") / "hosts"
    path.touch()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(VARIABLE, str(path))
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            patch.delenv(name)  # a proxy on loopback would lead anywhere
        yield path
    assert path.read_text() == ""


@pytest.fixture
async def rig(cluster):
    """For a module that has a `cluster` fixture."""
    async with open_rig(cluster) as rig:
        yield rig
