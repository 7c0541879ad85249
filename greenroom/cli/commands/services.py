"""`activate`, `deactivate`, `teardown`, `pin` and `unpin`: whether a submission has a service."""

import click

from greenroom.cli.changes import changing, print_change
from greenroom.cli.console import json_option
from greenroom.cli.options import force_option, why_option
from greenroom.pipeline.lifecycle.capacity import ensure_active
from greenroom.pipeline.lifecycle.transitions import deactivate, set_pinned, teardown
from greenroom.storage.registry.registry import Registry
from greenroom.system.users import current_user


@click.command("activate")
@click.argument("name", metavar="ID")
@why_option
@json_option
def activate_command(name: str, why: str, as_json: bool) -> None:
    """Start a submission's service from its stored artifact, if it is inactive or the service has died."""
    with changing(name) as (registry, submission_id):
        record = ensure_active(registry, submission_id, by=current_user(), why=why)
    place = f" at {record.service_url}" if record.service_url else "."
    print_change(record, f"{submission_id} is deployed{place}", as_json=as_json)


@click.command("deactivate")
@click.argument("name", metavar="ID")
@force_option
@why_option
@json_option
def deactivate_command(name: str, force: bool, why: str, as_json: bool) -> None:
    """Stop a submission's service. Its artifact stays, so `activate` is quick."""
    with changing(name) as (registry, submission_id):
        record = deactivate(registry, submission_id, by=current_user(), why=why, force=force)
    print_change(record, f"{submission_id} is {record.status}.", as_json=as_json)


@click.command("teardown")
@click.argument("name", metavar="ID")
@force_option
@why_option
@json_option
def teardown_command(name: str, force: bool, why: str, as_json: bool) -> None:
    """Stop a submission's service and delete its artifact, unless another shares it. The record stays."""
    with changing(name) as (registry, submission_id):
        record = teardown(registry, submission_id, by=current_user(), why=why, force=force)
    print_change(record, f"{submission_id} is {record.status}.", as_json=as_json)


@click.command("pin")
@click.argument("name", metavar="ID")
@json_option
def pin_command(name: str, as_json: bool) -> None:
    """Keep a submission live: it is never retired, and `up` starts it again if its service is lost."""
    registry = Registry.open(create=False)
    record = set_pinned(registry, registry.get(name).submission_id, True)
    print_change(record, f"{record.submission_id} is pinned.", as_json=as_json)


@click.command("unpin")
@click.argument("name", metavar="ID")
@json_option
def unpin_command(name: str, as_json: bool) -> None:
    """Let a submission be deactivated to make room again."""
    registry = Registry.open(create=False)
    record = set_pinned(registry, registry.get(name).submission_id, False)
    print_change(record, f"{record.submission_id} is not pinned.", as_json=as_json)
