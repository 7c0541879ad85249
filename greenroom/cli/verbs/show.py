"""`greenroom show`: one submission."""

import click

from greenroom.arena.scoreboard import update_ratings
from greenroom.cli.console import json_option, print_json, print_text
from greenroom.cli.flagged import flagged_text
from greenroom.cli.summary import print_summary
from greenroom.evaluation.measures.score import flagged
from greenroom.evaluation.tally import least_friendly
from greenroom.lifecycle.champion import current_champion
from greenroom.registry.public import public_record
from greenroom.registry.record import Record
from greenroom.registry.registry import Registry
from greenroom.registry.samples import samples_behind


@click.command("show")
@click.argument("submission_id", metavar="ID")
@click.option("--flagged", "only_flagged", is_flag=True, help="List every flagged reply, and nothing else.")
@json_option
def command(submission_id: str, only_flagged: bool, as_json: bool) -> None:
    """Show a submission's summary and its worst flagged replies, or with --json its whole record."""
    registry = Registry.open(create=False)
    update_ratings(registry)
    record = registry.get(submission_id)
    if only_flagged:
        _print_flagged(registry, record, as_json)
    elif as_json:
        print_json(public_record(record))
    else:
        champion = current_champion(registry)
        is_champion = champion is not None and champion.submission_id == record.submission_id
        print_summary(record, show_flagged=True, is_champion=is_champion)


def _print_flagged(registry: Registry, record: Record, as_json: bool) -> None:
    score = record.score
    replies = (
        flagged(least_friendly(samples_behind(registry, record.submission_id, score), score.judge))
        if score
        else []
    )
    if as_json:
        print_json([reply.model_dump() for reply in replies])
    else:
        nothing = "No reply was flagged." if score else f"{record.submission_id} has no score."
        print_text("\n".join(map(flagged_text, replies)) or nothing)
