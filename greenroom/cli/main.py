"""The entry point: finds a verb's module, and turns errors into a message and an exit status."""

import functools
import gc
import importlib
import os
import sys

import click

from greenroom.cli.console import print_text
from greenroom.errors import BadInputError, GreenroomError
from greenroom.system import clients
from greenroom.system.processes import speed_up_imports

# Each verb's module in commands/, and its summary, so that `--help` imports none of them.
_VERBS = {
    "submit": ("submit", "Run the whole pipeline on a model and give a verdict."),
    "choose": ("choose", "Race checkpoints and settings, and submit the winner."),
    "check": ("submit", "Run preflight alone; store nothing."),
    "quantize": ("quantize", "Run the quantizer alone."),
    "serve": ("serve", "Serve a model folder in the foreground."),
    "list": ("records", "List the submissions."),
    "show": ("records", "Show one submission."),
    "logs": ("maintenance", "Print a submission's log."),
    "chat": ("chat", "Talk to a deployed submission."),
    "resubmit": ("submit", "Submit the same commit and settings again."),
    "deactivate": ("lifecycle", "Stop a service; keep its artifact."),
    "activate": ("lifecycle", "Start an inactive submission's service."),
    "teardown": ("lifecycle", "Stop a service and delete its artifact."),
    "profile": ("measure", "Measure latency under load, of a submission or a URL."),
    "score": ("measure", "Judge the replies of a submission or a URL."),
    "judge": ("judge", "Judge replies that are stored in a file."),
    "compare": ("reports", "Set two submissions side by side."),
    "report": ("reports", "Write a submission's summary as HTML, Markdown or JUnit XML."),
    "promote": ("lifecycle", "Make a submission the champion."),
    "rollout": ("lifecycle", "Move users to a submission in steps: ID, status, abort."),
    "rollback": ("lifecycle", "Bring back the previous champion."),
    "blend": ("lifecycle", "Make a submission that answers through others."),
    "battles": ("arena", "Votes from and to files: import, export."),
    "leaderboard": ("arena", "List the submissions by rating."),
    "reward": ("reward", "Reward models from what people preferred: train, test."),
    "pin": ("lifecycle", "Keep a submission live when room is made."),
    "unpin": ("lifecycle", "Undo pin."),
    "up": ("up", "Run Prefect with its UI, a worker and the gateway."),
    "gateway": ("up", "Run the gateway and its pages alone."),
    "configure": ("platform", "Save the platform's blocks from a file."),
    "watch": ("watch", "Submit each new commit of a repo: add, list, remove."),
    "pause": ("platform", "Stop triggers and automatic changes."),
    "resume": ("platform", "Undo pause, and catch up."),
    "doctor": ("maintenance", "Check each configured part, and say how to fix what fails."),
    "gc": ("maintenance", "Show and free what the cache holds."),
}
_INTERRUPTED = 130


class _Verbs(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_VERBS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _VERBS:
            raise click.NoSuchCommand(cmd_name, possibilities=_VERBS, ctx=ctx)
        module = importlib.import_module(f"greenroom.cli.commands.{_VERBS[cmd_name][0]}")
        command: click.Command = getattr(module, f"{cmd_name}_command")
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(verb, summary) for verb, (_, summary) in _VERBS.items()])


@click.group(cls=_Verbs, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="greenroom")
@click.pass_context
def greenroom(context: click.Context) -> None:
    """Take a Hugging Face commit to a checked, scored chat service.

    Exit status: 0 done, 1 failed, 2 bad input, 3 the verdict is reject, 4 it is inconclusive.
    """
    clients.set_supplier(_lazy_supplier(context))


def main() -> None:
    speed_up_imports()
    # We show progress ourselves.
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        _refuse_undecodable(sys.argv[1:])
        status = greenroom(prog_name="greenroom", standalone_mode=False)
    except click.ClickException as error:
        error.show()
        status = error.exit_code
    except click.Abort:
        click.echo("Interrupted.", err=True)
        status = _INTERRUPTED
    except (GreenroomError, OSError) as error:
        # A full disk or a missing permission is no fault of ours, and a traceback would not help.
        print_text(f"error: {error}", err=True)
        status = getattr(error, "exit_status", GreenroomError.exit_status)
    gc.freeze()  # Or the exit would search all objects for garbage.
    sys.exit(status)


def _lazy_supplier(context: click.Context) -> clients.Supplier:
    """It may have to start Prefect, so it waits until settings name a block of credentials."""

    @functools.cache
    def supplier() -> clients.Supplier:
        connection = importlib.import_module("greenroom.cli.hosting.connection")
        opened: clients.Supplier = context.with_resource(connection.block_supplier())
        return opened

    return lambda settings: supplier()(settings)


def _refuse_undecodable(arguments: list[str]) -> None:
    for argument in arguments:
        if not os.path.exists(argument) and argument.encode(errors="replace").decode() != argument:  # noqa: PTH110
            raise BadInputError(f"The argument {argument!a} is not valid text. Set your terminal to UTF-8.")
