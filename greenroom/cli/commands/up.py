"""`up` and `gateway`: Prefect's server and UI, a worker, the deployments and the gateway; or the gateway alone."""

import fcntl
import logging
import os
from contextlib import ExitStack, suppress

import click

from greenroom.cli.console import json_option, print_json, print_text
from greenroom.cli.hosting.connection import UP_ADDRESS, prefect_api, standing_url
from greenroom.cli.hosting.embedded import SERVER_ADDRESS, Address, locked
from greenroom.cli.options import verbose_option
from greenroom.cli.progress import showing_progress
from greenroom.errors import BadInputError
from greenroom.evaluation.judging.process import LENDER_VARIABLE, lending_worker
from greenroom.pipeline.lifecycle.reaper import RunMonitor
from greenroom.pipeline.lifecycle.supervisor import Outage, Supervisor
from greenroom.serving.server import address_of, bind
from greenroom.storage.records.record import Record
from greenroom.storage.registry.platform import last_seen
from greenroom.storage.registry.registry import Registry
from greenroom.system.home import home
from greenroom.system.processes import Process, interrupt_once
from greenroom.web.access import CHAT_VARIABLE, MANAGE_VARIABLE, Tokens

logger = logging.getLogger(__name__)

_PORT = click.IntRange(0, 65535)


@click.command("up")
@click.option(
    "--port", type=_PORT, default=4200, show_default=True, help="Prefect's, unless you have a server."
)
@click.option(
    "--gateway-port", type=_PORT, default=8080, show_default=True, help="The gateway's. 0: any free."
)
@verbose_option
@json_option
def up_command(port: int, gateway_port: int, verbose: bool, as_json: bool) -> None:
    """Run the platform on loopback until Ctrl-C. With PREFECT_API_URL set, that server is used."""
    tokens = Tokens.for_address("127.0.0.1")
    interrupt_once()
    with suppress(KeyboardInterrupt), ExitStack() as stack:
        if not stack.enter_context(locked("up", fcntl.LOCK_EX | fcntl.LOCK_NB)):
            raise BadInputError(f"`greenroom up` is already running for {home()}.")
        stack.enter_context(showing_progress())
        gateway = stack.enter_context(bind("127.0.0.1", gateway_port))
        from greenroom.web.gateway import serving_gateway

        # Chats need no Prefect, so the gateway is the first to start and the last to stop.
        stack.enter_context(serving_gateway(gateway, Registry.open(), tokens))
        api_url = stack.enter_context(prefect_api(verbose=verbose, ui_port=port))
        _run(stack, api_url, address_of(gateway), verbose, as_json)


def _run(stack: ExitStack, api_url: str, gateway_url: str, verbose: bool, as_json: bool) -> None:
    from greenroom.blocks.platform import settings_or_last_seen
    from greenroom.cli.hosting.deployments import apply_deployments
    from greenroom.cli.hosting.upkeep import Worker, keep_up, start_worker
    from greenroom.flows.runtime.events import emit_outage, open_registry
    from greenroom.flows.runtime.lost_runs import WorkerStopMonitor, closing_unstarted_runs

    registry = open_registry()
    settings_or_last_seen(registry)  # A service may need the Hub's token to start.
    stack.enter_context(Supervisor(registry, emit_outage).running())
    logger.info("Applying the deployments")
    pool, pool_type = apply_deployments()
    if pool_type != "process":
        raise BadInputError(
            f"The work pool {pool} is of type {pool_type}, and `up` runs a process worker. The deployments are "
            "applied: start that pool's own worker, or change the Prefect variable greenroom_work_pool."
        )
    idle_seconds = last_seen(registry).settings.target.idle_seconds
    os.environ[LENDER_VARIABLE] = stack.enter_context(lending_worker(idle_seconds or None))
    stack.callback(_clean_up, registry, monitor := WorkerStopMonitor())
    worker = stack.enter_context(Worker(pool, verbose=verbose))
    stack.callback(monitor.note_live_runs)
    start_worker(worker, registry)
    stack.enter_context(closing_unstarted_runs(registry))
    Address(api_url=api_url, process=Process.of()).write(UP_ADDRESS)
    stack.callback(logger.info, "Stopping. Deployed services stay live.")
    _print_addresses(api_url, gateway_url, as_json)
    server = Address.read(SERVER_ADDRESS)
    keep_up(server if server and server.api_url == api_url else None, worker, registry)


def _clean_up(registry: Registry, monitor: RunMonitor) -> None:
    """Once the worker has stopped, after any run that could not do so itself."""
    from greenroom.flows.runtime.lost_runs import reconcile
    from greenroom.flows.runtime.retries import prefect_outage

    try:
        reconcile(registry, last_seen(registry).settings, monitor)
    except Exception as error:
        if not (cause := prefect_outage(error)):
            raise
        logger.warning("%s The next start cleans up.", cause)


def _print_addresses(api_url: str, gateway_url: str, as_json: bool) -> None:
    import prefect.settings

    from greenroom.cli.hosting.upkeep import worker_log
    from greenroom.web.api.hooks import SECRET_VARIABLE

    ui_url = prefect.settings.Settings().ui_url
    if as_json:
        print_json({"ui_url": ui_url, "api_url": api_url, "gateway_url": gateway_url})
        return
    webhook_note = "" if os.environ.get(SECRET_VARIABLE) else f"  (off until {SECRET_VARIABLE} is set)"
    print_text(
        "\nGreenroom is up. Ctrl-C stops it.\n\n"
        f"  Web app      {gateway_url}\n"
        f"  OpenAI API   {gateway_url}/v1\n"
        f"  Prefect UI   {ui_url}\n"
        f"  Prefect CLI  export PREFECT_API_URL={api_url}\n"
        f"  Hub webhook  {gateway_url}/hooks/huggingface{webhook_note}\n"
        f"  Worker log   {worker_log()}\n"
    )


@click.command("gateway")
@click.option(
    "--host",
    default="127.0.0.1",
    show_default=True,
    help=f"Off loopback, set {CHAT_VARIABLE} and {MANAGE_VARIABLE}.",
)
@click.option("--port", type=_PORT, default=8080, show_default=True, help="0: any free.")
def gateway_command(host: str, port: int) -> None:
    """Serve the pages and the routes to every submission. Any number can share one registry.

    Submitting, the webhook and events need a Prefect server: PREFECT_API_URL, or that of `greenroom up`.
    """
    with bind(host, port) as listener, suppress(KeyboardInterrupt), ExitStack() as stack:
        tokens = Tokens.for_address(listener.getsockname()[0])
        if api_url := standing_url():
            os.environ["PREFECT_API_URL"] = api_url
            from greenroom.flows.runtime.lost_runs import closing_unstarted_runs

            stack.enter_context(closing_unstarted_runs(Registry.open(listener=_publish)))

        from greenroom.web.gateway import serve_gateway

        # On a cluster there is no `up`, and this is the one process of ours that is always there.
        with Supervisor(Registry.open(listener=_publish), _emit_outage, cluster_only=True).running():
            serve_gateway(listener, tokens, lambda: print_text(f"The gateway is at {address_of(listener)}"))


def _publish(before: Record | None, after: Record) -> None:
    if os.environ.get("PREFECT_API_URL"):
        from greenroom.flows.runtime.events import publish

        publish(before, after)


def _emit_outage(outage: Outage) -> None:
    if os.environ.get("PREFECT_API_URL"):
        from greenroom.flows.runtime.events import emit_outage

        emit_outage(outage)
