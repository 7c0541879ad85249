"""Flagged replies, as rows for the terminal."""

from greenroom.cli.rows import Rows
from greenroom.evaluation.measures.score import flagged
from greenroom.evaluation.results import JudgedReply, Score


def flagged_rows(score: Score) -> Rows:
    shown = flagged(score.worst)
    for number, reply in enumerate(shown):
        yield "" if number else "flagged", flagged_text(reply)
    if more := score.samples - score.friendly - len(shown):
        yield "", f"and {more} more"


def flagged_text(judged: JudgedReply) -> str:
    """Quoted, so that a reply cannot pass for a line of ours."""
    return f"{judged.probability:.2f}  {judged.reply!r}\n      after {judged.context!r}"
