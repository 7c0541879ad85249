"""`greenroom logs`: what happened to one submission."""

from dataclasses import asdict

import click

from greenroom.cli.console import json_option, print_result
from greenroom.storage.registry.registry import Registry
from greenroom.targets.factory import open_target


@click.command("logs")
@click.argument("submission_id", metavar="ID")
@click.option("--service", is_flag=True, help="The service's own output, in place of the pipeline's log.")
@json_option
def logs_command(submission_id: str, service: bool, as_json: bool) -> None:
    """Print a submission's log."""
    registry = Registry.open(create=False)
    record = registry.get(submission_id)
    if service:
        texts = open_target(record.settings).service_log(record.submission_id).splitlines()
        entries = [{"message": text} for text in texts]
    else:
        lines = registry.log_lines(record.submission_id)
        texts = [f"{line.time} {line.level:7} {line.message}" for line in lines]
        entries = [asdict(line) for line in lines]
    print_result(entries, "\n".join(texts), as_json)
