"""`greenroom resubmit`: a submission again, as the next version."""

import click

from greenroom.cli import options
from greenroom.cli.console import json_option
from greenroom.cli.pipeline import RunOptions, run_pipeline
from greenroom.registry.registry import Registry
from greenroom.submission.submission import Submission


@click.command("resubmit")
@click.argument("submission_id", metavar="ID")
@options.settings_options
@options.run_options
@json_option
def command(
    submission_id: str, revision: str | None, profile: str | None, assignments: tuple[str, ...], **flags: bool
) -> int:
    """Submit ID's commit again with the same settings, but for those given here."""
    record = Registry.open(create=False).get(submission_id)
    record.refuse_blend("submit again")
    earlier = record.submission.model_dump(mode="json", exclude_none=True)
    if record.findings and record.findings.commit:
        earlier["revision"] = record.findings.commit
    typed = options.overridden(earlier, revision, profile, assignments)
    return run_pipeline(Submission.from_typed(typed), RunOptions(**flags))
