"""A sweep and a score as rows for the terminal."""

from greenroom.cli.console import in_columns
from greenroom.cli.rows import Rows, Table
from greenroom.evaluation import wording
from greenroom.evaluation.public import flagged
from greenroom.evaluation.results import JudgedReply, Score, Sweep


def sweep_rows(sweep: Sweep) -> Rows:
    table = [wording.LEVEL_COLUMNS, *map(wording.level_cells, sweep.all_levels)]
    yield "profile", Table(in_columns(table))
    yield from (("", note) for note in wording.sweep_notes(sweep))


def score_rows(score: Score) -> Rows:
    yield "score", wording.score_text(score)
    yield "judge", f"{score.judge}, on {score.probe_set}"
    if score.flaws:
        yield "replies", wording.flaws_text(score.flaws)
    if comparison := score.comparison:
        yield "champion", wording.difference_text(comparison)
        if comparison.preference:
            yield "", wording.preference_text(comparison.preference)


def flagged_rows(score: Score) -> Rows:
    shown = flagged(score.worst)
    for number, reply in enumerate(shown):
        yield "" if number else "flagged", flagged_text(reply)
    if more := score.samples - score.friendly - len(shown):
        yield "", f"and {more} more"


def flagged_text(judged: JudgedReply) -> str:
    """Quoted, so that a reply cannot pass for a line of ours."""
    return f"{judged.probability:.2f}  {judged.reply!r}\n      after {judged.context!r}"
