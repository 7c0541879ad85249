"""A mistyped reward model, judge or probe file is found now, not after the weights are packaged."""

from pathlib import Path

from huggingface_hub import try_to_load_from_cache

from greenroom.checkpoints.config import json_object
from greenroom.errors import BadInputError, GreenroomError
from greenroom.evaluation.judging.chat_model import judge_endpoint
from greenroom.evaluation.probes import load_probes
from greenroom.formats.urls import is_url
from greenroom.models.hub.repo import head_commit, pin
from greenroom.models.hub.source import CONFIG
from greenroom.models.intake.files import MAX_CONFIG_BYTES
from greenroom.serving.reward import is_embedding_model
from greenroom.settings.evaluation import DEFAULT_FLUENCY_MODEL, EvaluationPolicy
from greenroom.submission.names import is_folder, is_hub_id, is_reward_url


def evaluation_problems(policy: EvaluationPolicy) -> list[str]:
    problems = [] if is_url(policy.judge) else classifier_problems(policy.judge, "judge")
    if policy.fluency_model and policy.fluency_model != DEFAULT_FLUENCY_MODEL:
        try:
            _config_of(policy.fluency_model)
        except BadInputError as error:
            problems.append(f"The fluency model: {error}")
    try:
        if policy.data:
            load_probes(policy.data)
        if is_url(policy.judge):
            judge_endpoint("judge", policy.judge, policy.judge_model)
    except BadInputError as error:
        problems.append(str(error))
    return problems


def reward_problems(location: str) -> list[str]:
    try:
        pin_reward_model(location)
    except BadInputError as error:
        return [str(error)]
    return []


def pin_reward_model(location: str) -> str | None:
    """The commit that a service is to load, now and whenever it starts again. A folder or a URL has none."""
    if is_reward_url(location):
        return None
    commit = None if is_folder(location) else _newest_commit(location)
    if problems := classifier_problems(location, "reward model", may_embed=True, commit=commit):
        raise BadInputError(problems[0])
    return commit


def classifier_problems(
    location: str, role: str, *, may_embed: bool = False, commit: str | None = None
) -> list[str]:
    try:
        architectures = json_object(_config_of(location, commit), CONFIG).get("architectures")
    except BadInputError as error:
        return [f"The {role}: {error}"]
    if may_embed and isinstance(architectures, list) and is_embedding_model(list(map(str, architectures))):
        return []
    if architectures and "ForSequenceClassification" not in str(architectures):
        kinds = "a sequence classifier" + " or an embedding model" * may_embed
        return [f"The {role} {location} is not {kinds} (it is {architectures}). Name one that is."]
    return []


def _newest_commit(repo: str) -> str:
    """Where the Hub does not tell, the one in the Hub cache."""
    try:
        return head_commit(repo)
    except GreenroomError as error:
        if cached := _cached_config(repo, None):
            return cached.parent.name
        if isinstance(error, BadInputError):
            raise BadInputError(f"The reward model: {error}") from None
        raise


def _cached_config(location: str, commit: str | None) -> Path | None:
    if is_folder(location) or not is_hub_id(location):
        return None
    cached = try_to_load_from_cache(location, CONFIG, revision=commit)
    return Path(cached) if isinstance(cached, str) else None


def _config_of(location: str, commit: str | None = None) -> bytes:
    if cached := _cached_config(location, commit):
        return cached.read_bytes()
    source = pin(location, commit)
    if CONFIG not in source.files:
        raise BadInputError(f"{location} has no {CONFIG}.")
    return source.read(CONFIG, 0, MAX_CONFIG_BYTES)
