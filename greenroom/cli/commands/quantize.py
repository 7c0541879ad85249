"""`greenroom quantize`: the quantizer alone, from a model to a folder that transformers loads."""

import dataclasses
import logging
import time
from pathlib import Path
from typing import TYPE_CHECKING

import click

from greenroom.cli.console import json_option, print_json, print_text
from greenroom.cli.progress import showing_progress
from greenroom.errors import BadInputError
from greenroom.formats.conversations.conversation import Conversation
from greenroom.formats.conversations.files import read_conversations
from greenroom.formats.profiles import PROFILES, Damage, Profile, quantizing_profiles
from greenroom.formats.schema import Problems
from greenroom.formats.units import format_bytes, format_seconds
from greenroom.models.hub.repo import AnySource, pin
from greenroom.models.hub.source import CONFIG, FolderSource
from greenroom.models.intake.source_model import find_source_model
from greenroom.models.intake.weights import Weights, inspect_weights
from greenroom.packaging.scratch import staged_output
from greenroom.quantization import plan
from greenroom.submission.submission import Submission
from greenroom.system.processes import interrupt_once

if TYPE_CHECKING:
    import torch

    from greenroom.quantization.chats import DamageText

logger = logging.getLogger(__name__)

_CALIBRATED = " or ".join(name for name in quantizing_profiles() if PROFILES[name].calibrated)
_ROUNDED = " or ".join(name for name in quantizing_profiles() if not PROFILES[name].calibrated)


@click.command("quantize")
@click.argument("model")
@click.argument("out", type=click.Path(path_type=Path))
@click.option("--profile", default="s0", show_default=True, help=", ".join(quantizing_profiles()) + ".")
@click.option("--revision", help="A branch, tag or commit. Default: the head of main.")
@click.option("--subfolder", help="The model's folder inside the repo.")
@click.option("--device", default="auto", show_default=True, help="auto, cpu, cuda or cuda:N.")
@click.option(
    "--calibration",
    type=click.Path(path_type=Path),
    help=f"Conversations for {_CALIBRATED}. Default: our own.",
)
@click.option(
    "--data",
    type=click.Path(path_type=Path),
    help="Conversations to measure the damage on. Default: our own.",
)
@click.option(
    "--no-damage",
    is_flag=True,
    help=f"Do not measure the damage. With {_ROUNDED}, also skip the slower checks, which `check` makes.",
)
@json_option
def quantize_command(
    model: str,
    out: Path,
    device: str,
    calibration: Path | None,
    data: Path | None,
    no_damage: bool,
    as_json: bool,
    **typed: str,
) -> None:
    """Quantize MODEL (a Hub id, a Hub URL or a folder) into the new or empty folder OUT."""
    started = time.monotonic()
    interrupt_once()
    submission = Submission.from_typed(typed | {"model_repo": model}, "The command")
    profile, out = submission.profile, out.expanduser()
    plan.require_quantizing(profile)
    is_calibrated = PROFILES[profile].calibrated
    if calibration and not is_calibrated:
        raise BadInputError(
            f"{profile} uses no calibration text. Add --profile {_CALIBRATED}, or drop --calibration."
        )
    if data and no_damage:
        raise BadInputError("--data is what the damage is measured on. Drop it, or drop --no-damage.")
    calibrating = read_conversations(calibration) if calibration else []
    chats = [each.as_chat() for each in calibrating] or None
    text = _damage_text(data, calibrating) if data else None
    with showing_progress(), staged_output(out) as (downloads, built):
        source = pin(submission.model_repo, submission.revision, submission.subfolder)
        chosen = _choose_device(device)
        weights = _check(source, submission, will_run_model=is_calibrated or not no_damage)
        original = _fetch(weights, downloads)
        for name in weights.model.companions:
            weights.model.download(name, built)
        from greenroom.quantization.quantize import quantize_folder

        quantize_folder(original, built, profile, chosen, chats)
        damage = None if no_damage else _damage(original, built, profile, chosen, text)
    before = sum(weights.file_bytes.values())
    after = sum(path.stat().st_size for path in out.glob("*.safetensors"))
    seconds = time.monotonic() - started
    if as_json:
        identity = {"model_repo": submission.repo_id, "revision": source.commit, "profile": profile}
        sizes = {"path": str(out.absolute()), "source_bytes": before, "bytes": after}
        measures = {"seconds": round(seconds, 2), "damage": damage and dataclasses.asdict(damage)}
        print_json(identity | {"device": str(chosen)} | sizes | measures)
        return
    print_text(
        f"{out}: {profile}, {format_bytes(before)} to {format_bytes(after)} in {format_seconds(seconds)}"
    )
    if damage:
        print_text(f"damage: {damage}")


def _choose_device(requested: str) -> "torch.device":
    from greenroom.system.devices import choose_device, describe_device

    device = choose_device(requested)
    if requested == "auto":
        logger.info("Device: %s", describe_device(device))
    return device


def _check(source: AnySource, submission: Submission, will_run_model: bool) -> Weights:
    """Preflight. Its checks with transformers take longer than plain rounding, which goes without."""
    if not will_run_model:
        problems = Problems()
        weights = inspect_weights(find_source_model(source, problems), problems)
        is_clean = not (problems or problems.warnings)
        if weights and is_clean and not plan.refusals(weights.config, weights.shapes, submission.profile):
            return weights
    from greenroom.pipeline.preflight.model import inspect_model

    model = inspect_model(source, submission.profile)
    model.problems.raise_any(submission.repo_id)
    for warning in model.problems.warnings:
        logger.warning("%s", warning)
    assert model.weights
    return model.weights


def _fetch(weights: Weights, downloads: Path) -> Path:
    if isinstance(source := weights.model.source, FolderSource) and weights.is_as_pushed:
        return source.local_path(CONFIG).parent
    weights.fetch_all(downloads)
    return downloads


def _damage_text(data: Path, calibrating: list[Conversation]) -> "DamageText":
    from greenroom.evaluation.measures.damage import chats_in
    from greenroom.quantization.chats import DamageText

    if not set(calibrating).isdisjoint(read_conversations(data.expanduser())):
        raise BadInputError(
            f"{data} has conversations that --calibration has too, on which the damage would look too small. "
            "Give each its own."
        )
    return DamageText.from_data(chats_in(str(data)))


def _damage(
    original: Path, built: Path, profile: Profile, device: "torch.device", text: "DamageText | None"
) -> Damage:
    from greenroom.quantization.damage import measure_damage

    bound = PROFILES[profile].max_damage_kl
    assert bound is not None
    damage = measure_damage(original, built, device, text, bound)
    if (outcome := damage.outcome(bound)) != "pass":
        verb = "is" if outcome == "fail" else "may be"
        logger.warning("The damage %s above %s, the default gate for %s", verb, bound, profile)
    return damage
