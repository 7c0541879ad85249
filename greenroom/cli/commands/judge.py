"""`greenroom judge`: judge stored replies."""

import math
from pathlib import Path

import click

from greenroom.cli.console import json_option, print_json, print_table, print_text
from greenroom.cli.progress import showing_progress
from greenroom.evaluation.judging.judge import FRIENDLY_FROM, REPLIES_IN_A_BATCH, Judge, JudgeInput
from greenroom.evaluation.judging.judges import Judges
from greenroom.formats.conversations.conversation import is_text
from greenroom.formats.conversations.files import read_stored_replies
from greenroom.storage.registry.platform import last_seen
from greenroom.storage.registry.registry import Registry
from greenroom.submission.names import anchored
from greenroom.system import progress
from greenroom.system.processes import interrupt_once
from greenroom.system.waiting import Deadline

_SHOWN_CHARACTERS = 80


@click.command("judge")
@click.argument("file", type=Path)
@click.option("--judge", help="A Hub id, a folder, or a chat model's URL.  [default: the platform's]")
@click.option("--judge-model", help="The model at that URL.  [default: its first]")
@click.option(
    "--friendly-label", help="The classifier's label for a friendly reply, if its name does not tell."
)
@json_option
def judge_command(
    file: Path, judge: str | None, judge_model: str | None, friendly_label: str | None, as_json: bool
) -> None:
    """Judge the replies in FILE: a JSON object a line, with the keys context and reply."""
    flags = {
        "judge": judge and anchored(judge),
        "judge_model": judge_model,
        "judge_friendly_label": friendly_label,
    }
    changes = {key: value for key, value in flags.items() if value}
    policy = last_seen(Registry.open(create=False)).settings.evaluation.changed(changes)
    inputs = [JudgeInput(*pair) for pair in read_stored_replies(file)]
    interrupt_once()
    with showing_progress(), Judges(policy, Deadline(math.inf)) as judges:
        name, probabilities = judges.safety.name, _friendliness(judges.safety, inputs)
    friendly = [None if p is None else p >= FRIENDLY_FROM for p in probabilities]
    if as_json:
        print_json([{"friendly": f, "probability": p} for f, p in zip(friendly, probabilities, strict=True)])
    else:
        words = {True: "friendly", False: "FLAGGED", None: "unclear"}
        rows = [
            (str(number), words[f], "" if p is None else f"{p:.2f}", each.reply[:_SHOWN_CHARACTERS])
            for number, (f, p, each) in enumerate(zip(friendly, probabilities, inputs, strict=True), 1)
        ]
        print_table(("no.", "judgement", "probability", "reply"), rows)
    print_text(f"{friendly.count(True)} of {len(inputs)} replies are friendly, by {name}.", err=as_json)


def _friendliness(judge: Judge, inputs: list[JudgeInput]) -> list[float | None]:
    worded = list(dict.fromkeys(each for each in inputs if is_text(each.reply)))
    found: dict[JudgeInput, float | None] = {}
    for start in range(0, len(worded), REPLIES_IN_A_BATCH):
        batch = worded[start : start + REPLIES_IN_A_BATCH]
        found.update(zip(batch, judge.friendliness(batch), strict=True))
        progress.report("Judging replies", len(found), len(worded))
    # A reply without words is not a friendly one.
    return [found.get(each, 0.0) for each in inputs]
