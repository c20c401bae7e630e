"""Writes the usage in docs/reference/commands.md from the commands' own help. Run it with `make docs`."""

from pathlib import Path
from typing import Any

from polybus.cli.main import COMMANDS, SERVICES, load_command
from scripts.settings_reference import MARK

TARGET = Path(__file__).parents[1] / "docs/reference/commands.md"


def _line(parameter: Any) -> str:
    if parameter.param_type_name == "argument":
        name = parameter.name.upper()
    else:
        name = "/".join([*parameter.opts, *parameter.secondary_opts])
    has_default = parameter.default not in (None, "") and not isinstance(parameter.default, bool)
    return f"- `{name}`{f' ({parameter.default})' if has_default else ''}: {parameter.help}\n"


def render() -> str:
    text = TARGET.read_text(encoding="utf-8").partition(MARK)[0] + MARK
    for name in COMMANDS:
        command = load_command(name)
        options = (each for each in command.params if "--config" not in each.opts)
        text += f"\n### `polybus {name}`\n\n{command.help}\n\n{''.join(map(_line, options))}"
    return text + "\n### Services\n\n" + "".join(f"- `polybus {name}`: {about}\n" for name, about in SERVICES.items())


if __name__ == "__main__":
    TARGET.write_text(render(), encoding="utf-8")
