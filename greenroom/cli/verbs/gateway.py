"""`greenroom gateway`: the gateway alone."""

import os
from contextlib import suppress

import click

from greenroom.cli.console import print_text
from greenroom.cli.hosting.connection import standing_url
from greenroom.lifecycle.supervisor import Outage, Supervisor
from greenroom.registry.record import Record
from greenroom.registry.registry import Registry
from greenroom.serving.server import address_of, bind
from greenroom.web.access import CHAT_VARIABLE, MANAGE_VARIABLE, Tokens


@click.command("gateway")
@click.option(
    "--host",
    default="127.0.0.1",
    show_default=True,
    help=f"Off loopback, set {CHAT_VARIABLE} and {MANAGE_VARIABLE}.",
)
@click.option("--port", type=click.IntRange(0, 65535), default=8080, show_default=True, help="0: any free.")
def command(host: str, port: int) -> None:
    """Serve the pages and the routes to every submission. Any number can share one registry.

    Submitting, the webhook and events need a Prefect server: PREFECT_API_URL, or that of `greenroom up`.
    """
    with bind(host, port) as listener, suppress(KeyboardInterrupt):
        tokens = Tokens.for_address(listener.getsockname()[0])
        if api_url := standing_url():
            os.environ["PREFECT_API_URL"] = api_url

        from greenroom.web.server import serve_gateway

        # On a cluster there is no `up`, and this is the one process of ours that is always there.
        with Supervisor(Registry.open(listener=_publish), _alarm, cluster_only=True).running():
            serve_gateway(listener, tokens, lambda: print_text(f"The gateway is at {address_of(listener)}"))


def _publish(before: Record | None, after: Record) -> None:
    if os.environ.get("PREFECT_API_URL"):
        from greenroom.flows.runtime.events import publish

        publish(before, after)


def _alarm(outage: Outage) -> None:
    if os.environ.get("PREFECT_API_URL"):
        from greenroom.flows.runtime.events import emit_outage

        emit_outage(outage)
