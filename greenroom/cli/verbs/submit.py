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
    typed = options.overridden(options.model_or_file(model, file), revision, profile, assignments)
    return run_pipeline(Submission.from_typed(typed, str(file or "The submission")), RunOptions(**flags))
