"""The rows of the results, and their Markdown."""

from typing import NamedTuple


class Row(NamedTuple):
    what: str
    found: str
    bound: str = ""
    # passed, failed or not run. A figure without a bound has none.
    outcome: str = ""


def at_most(what, value, most, form=".1e"):
    """NaN fails."""
    return Row(what, f"{value:{form}}", f"{most:{form}}", "passed" if value <= most else "failed")


def line(cells):
    return "| " + " | ".join(" ".join(cell.replace("|", "/").split()) for cell in cells) + " |"


def markdown(rows):
    """Each row is a part's name and a `Row`."""
    head = ["| part | what | found | at most | outcome |", "|---|---|---|---|---|"]
    return "\n".join([*head, *(line([part, *row]) for part, row in rows)])
