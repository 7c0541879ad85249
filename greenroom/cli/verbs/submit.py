"""`greenroom submit`: the whole pipeline."""

from pathlib import Path

import click

from greenroom.cli import options
from greenroom.cli.console import json_option
from greenroom.cli.pipeline import RunOptions, run_pipeline
from greenroom.submission.submission import Submission


@click.command("submit")
@click.argument("model", required=False)
@options.file_option
@options.settings_options
@options.run_options
@json_option
def command(
    model: str | None,
    file: Path | None,
    revision: str | None,
    profile: str | None,
    assignments: tuple[str, ...],
    **flags: bool,
) -> int:
    """Check, quantize, deploy and measure MODEL, a Hub id, a Hub URL or a folder, and give a verdict."""
    with options.typed_submission(model, file, revision, profile, assignments) as typed:
        submission = Submission.from_typed(typed)
    return run_pipeline(submission, RunOptions(**flags))
