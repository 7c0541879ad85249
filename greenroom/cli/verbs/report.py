"""`greenroom report`: a submission as one HTML page."""

from pathlib import Path

import click

from greenroom.cli.console import json_option, print_json, print_text
from greenroom.errors import BadInputError
from greenroom.registry.registry import Registry
from greenroom.report.page import render_report


@click.command("report")
@click.argument("submission_id", metavar="ID")
@click.option(
    "-o", "--output", type=Path, metavar="FILE", help="A file or folder; - for stdout.  [default: ID.html]"
)
@json_option
def command(submission_id: str, output: Path | None, as_json: bool) -> None:
    """Write a page that needs no network: verdict, stages, latency against load, score and worst replies."""
    record = Registry.open(create=False).get(submission_id)
    page = render_report(record).encode(errors="replace")
    if output == Path("-"):
        if as_json:
            raise BadInputError("With --json, stdout is for the JSON value. Give -o a file.")
        click.echo(page)
        return
    path = (output or Path()).expanduser()
    try:
        path = path / f"{record.submission_id}.html" if path.is_dir() else path
        path.write_bytes(page)
    except OSError as error:
        raise BadInputError(f"Cannot write {path}: {error.strerror}. Choose another file with -o.") from None
    if as_json:
        print_json({"submission_id": record.submission_id, "path": str(path.absolute())})
    else:
        print_text(f"Wrote {path}")
