"""`greenroom check`: preflight alone."""

from pathlib import Path

import click

from greenroom.cli import options
from greenroom.cli.console import json_option, print_json, print_text
from greenroom.cli.hub_token import use_hub_token
from greenroom.cli.summary import print_summary
from greenroom.preflight.findings import Findings
from greenroom.registry.platform import last_seen
from greenroom.registry.public import public_record
from greenroom.registry.registry import Registry
from greenroom.submission.submission import Submission
from greenroom.units import format_bytes
from greenroom.users import current_user


@click.command("check")
@click.argument("model", required=False)
@options.file_option
@options.settings_options
@json_option
def command(
    model: str | None,
    file: Path | None,
    revision: str | None,
    profile: str | None,
    assignments: tuple[str, ...],
    as_json: bool,
) -> None:
    """Check MODEL and its settings from its config, tokenizer and headers. Nothing is stored."""
    with options.typed_submission(model, file, revision, profile, assignments) as typed:
        submission = Submission.from_typed(typed)
    registry = Registry.open(create=False)
    seen = last_seen(registry)
    use_hub_token(seen)

    from greenroom.preflight.check import check_submission

    plan = check_submission(submission, seen.settings)
    record = registry.draft(submission, seen.settings, by=current_user()).changed(findings=plan.findings)
    if as_json:
        for warning in plan.findings.warnings:
            print_text(f"warning: {warning}", err=True)
        print_json(public_record(record))
    else:
        print_summary(record)
        print_text(f"It can be submitted. {_in_words(plan.findings)}")


def _in_words(findings: Findings) -> str:
    estimate = findings.estimate
    assert estimate
    return (
        f"It will download {format_bytes(findings.source_bytes)}, need {format_bytes(estimate.packaging_bytes)} of "
        f"shared memory or disk for packaging, store about {format_bytes(estimate.artifact_bytes)}, "
        f"and be served in about {format_bytes(estimate.serving_bytes)} of memory beside the engine's own."
    )
