"""`greenroom chat`: talk to a deployed submission."""

import sys
from collections.abc import Iterator
from typing import Any

import click
import httpx

from greenroom.cli.console import json_option, print_json, print_text, program
from greenroom.conversations.conversation import Conversation, Message
from greenroom.errors import BadInputError, GreenroomError
from greenroom.registry.record import Record
from greenroom.registry.registry import Registry


@click.command("chat")
@click.argument("submission_id", metavar="ID")
@click.argument("message", required=False)
@click.option("--memory", default="", help="The bot's persona.")
@json_option
def command(submission_id: str, message: str | None, memory: str, as_json: bool) -> None:
    """Send MESSAGE and print the reply. Without one, chat a line at a time until Ctrl-D."""
    record = Registry.open(create=False).get(submission_id)
    if record.service_url is None:
        remedy = {"inactive": "activate", "pending": "show"}.get(record.status, "resubmit")
        raise BadInputError(
            f"{record.submission_id} is {record.status}, so it has no service. "
            f"Try: {program()} {remedy} {record.submission_id}"
        )
    if as_json and message is None:
        raise BadInputError("With --json, give the MESSAGE as an argument.")
    conversation = Conversation(memory=memory)
    for text in _typed_lines() if message is None else [message]:
        conversation = _with_message(conversation, conversation.user_name, text)
        reply = _ask(record, conversation)
        if as_json:
            print_json(reply)
        else:
            print_text(reply["model_output"])
        conversation = _with_message(conversation, conversation.bot_name, reply["model_output"])


def _typed_lines() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            click.echo("> ", nl=False, err=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.strip()


def _with_message(conversation: Conversation, sender: str, text: str) -> Conversation:
    message = Message(sender=sender, message=text.encode(errors="replace").decode())
    return conversation.model_copy(update={"chat_history": (*conversation.chat_history, message)})


def _ask(record: Record, conversation: Conversation) -> Any:
    try:
        response = httpx.post(
            f"{record.service_url}/chat",
            json=conversation.model_dump(mode="json"),
            timeout=record.settings.evaluation.request_timeout,
            trust_env=False,
        )
    except httpx.TransportError as error:
        raise GreenroomError(
            f"The service at {record.service_url} does not answer ({type(error).__name__}). "
            f"If it has stopped, start it with: {program()} activate {record.submission_id}"
        ) from error
    if not response.is_success:
        raise GreenroomError(f"The service answered {response.status_code}: {response.text[:500]}")
    return response.json()
