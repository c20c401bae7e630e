"""The oldest versions that pyproject.toml allows."""

import tomllib

from packaging.requirements import Requirement

from tests.support.cluster import ROOT


def test_no_msgspec_is_allowed_whose_decoding_errors_are_not_value_errors():
    """Readers of outside input catch `ValueError`, which `msgspec.DecodeError` is from 0.21 on."""
    listed = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    [versions] = [each.specifier for each in map(Requirement, listed) if each.name == "msgspec"]
    assert "0.19.0" not in versions and "0.20.0" not in versions
