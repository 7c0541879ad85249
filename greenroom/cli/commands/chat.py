"""`greenroom chat`: talk to a deployed submission."""

import asyncio
import sys
from collections.abc import Iterator

import click

from greenroom.cli.console import json_option, print_result
from greenroom.errors import BadInputError
from greenroom.formats.conversations.conversation import Conversation
from greenroom.routing.connections import Json
from greenroom.routing.route import find_route
from greenroom.routing.router import Router
from greenroom.storage.registry.registry import Registry


@click.command("chat")
@click.argument("name", metavar="ID")
@click.argument("message", required=False)
@click.option("--memory", default="", help="The bot's persona.")
@json_option
def chat_command(name: str, message: str | None, memory: str, as_json: bool) -> None:
    """Send MESSAGE and print the reply. Without one, chat a line at a time until Ctrl-D. `champion` is an ID."""
    registry = Registry.open(create=False)
    find_route(registry, name)  # Refused before anything is typed.
    if as_json and message is None:
        raise BadInputError("With --json, give the MESSAGE as an argument.")
    conversation = Conversation(memory=memory)
    for text in _typed_lines() if message is None else [message]:
        conversation = conversation.with_message(text.encode(errors="replace").decode())
        reply = asyncio.run(_ask(registry, name, conversation))
        print_result(reply, reply["model_output"], as_json)
        conversation = conversation.with_message(reply["model_output"], from_bot=True)


def _typed_lines() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            click.echo("> ", nl=False, err=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.strip()


async def _ask(registry: Registry, name: str, conversation: Conversation) -> Json:
    async with Router(registry) as router:
        return await router.chat(name, conversation)
