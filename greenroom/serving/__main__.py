"""`python -m greenroom.serving SPEC.json`: how a target starts a service."""

import json
import logging
import os
import socket
import sys
from pathlib import Path

import click

from greenroom.errors import BadInputError, GreenroomError, TransientError, describe
from greenroom.formats.schema import parse
from greenroom.serving.server import bind, serve
from greenroom.serving.spec import OUTAGE_EXIT_STATUS, ServiceSpec


@click.command()
@click.argument("spec_file", type=click.Path(path_type=Path))
@click.option("--fd", type=click.IntRange(0), help="A TCP socket that is bound and not yet listening.")
@click.option("--host", default="127.0.0.1", show_default=True)
@click.option("--port", type=click.IntRange(0, 65535))
@click.option("--no-key", is_flag=True, help="Ask for no key on any address: the network guards the port.")
@click.option("--open-metrics", is_flag=True, help="Ask for no key on /metrics.")
@click.option("--hub-token-on-stdin", is_flag=True, help="For fetching the reward model.")
def main(
    spec_file: Path,
    fd: int | None,
    host: str,
    port: int | None,
    no_key: bool,
    open_metrics: bool,
    hub_token_on_stdin: bool,
) -> None:
    """Run the service that SPEC_FILE describes. It listens once its models are loaded."""
    if (fd is None) == (port is None):
        raise click.UsageError("Give either --fd or --port.")
    if hub_token_on_stdin:
        os.environ["HF_TOKEN"] = sys.stdin.read()
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("greenroom").setLevel(logging.INFO)
    try:
        listener = bind(host, port or 0) if fd is None else socket.socket(fileno=fd)
        serve(_read(spec_file), listener, is_network_guarded=no_key, has_open_metrics=open_metrics)
    except Exception as error:
        if not isinstance(error, BadInputError | TransientError):
            logging.exception("The service failed.")
        # Targets show the last line of the log, so the whole cause goes on one.
        click.echo(f"error: {' '.join(describe(error).split())}", err=True)
        if isinstance(error, TransientError):
            sys.exit(OUTAGE_EXIT_STATUS)
        sys.exit(error.exit_status if isinstance(error, GreenroomError) else 1)


def _read(path: Path) -> ServiceSpec:
    try:
        data = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise BadInputError(f"Cannot read the spec {path}: {error}") from None
    return parse(ServiceSpec, data, f"The spec {path}")


if __name__ == "__main__":
    main()
