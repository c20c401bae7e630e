"""The code and the commands that the guides show."""

import re
import shlex

from tests.support.cluster import ROOT


def blocks(guide, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / f"docs/guides/{guide}.md").read_text(), re.DOTALL)


def commands(guide, program):
    lines = "".join(blocks(guide, "sh")).splitlines()
    return [shlex.split(line.removeprefix(program), comments=True) for line in lines if line.startswith(program)]
