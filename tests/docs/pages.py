"""Reading the manual: its pages, their code blocks, and the commands in those."""

import re
import shlex

from tests.support.requirements import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)
_COMMAND = re.compile(r"^(?:inside )?(?:greenroom|\./scripts/run) (.*?)(?: < \S+)?$", re.MULTILINE)


def blocks(page, language):
    return [code for found, code in _BLOCK.findall(page.read_text()) if found == language]


def prose(page):
    return _BLOCK.sub("", page.read_text())


def commands(page):
    """The arguments of each `greenroom` command."""
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ")
    return [shlex.split(line, comments=True) for line in _COMMAND.findall(lines)]
