"""A mistyped reward model or judge is found now, not after the weights are packaged."""

from pathlib import Path

from huggingface_hub import try_to_load_from_cache

from greenroom.errors import BadInputError
from greenroom.hub.pin import pin
from greenroom.hub.source import CONFIG
from greenroom.intake.files import MAX_CONFIG_BYTES
from greenroom.jsonfiles import json_object
from greenroom.serving.reward import is_embedding_model
from greenroom.submission.location import is_folder, is_hub_id, is_reward_url


def reward_problems(location: str) -> list[str]:
    return [] if is_reward_url(location) else classifier_problems(location, "reward model", may_embed=True)


def classifier_problems(location: str, role: str, *, may_embed: bool = False) -> list[str]:
    try:
        architectures = json_object(_config_of(location), CONFIG).get("architectures")
    except BadInputError as error:
        return [f"The {role}: {error}"]
    if may_embed and isinstance(architectures, list) and is_embedding_model(list(map(str, architectures))):
        return []
    if architectures and "ForSequenceClassification" not in str(architectures):
        kinds = "a sequence classifier" + " or an embedding model" * may_embed
        return [f"The {role} {location} is not {kinds} (it is {architectures}). Name one that is."]
    return []


def _config_of(location: str) -> bytes:
    if not is_folder(location) and is_hub_id(location):
        cached = try_to_load_from_cache(location, CONFIG)
        if isinstance(cached, str):
            return Path(cached).read_bytes()
    source = pin(location)
    if CONFIG not in source.files:
        raise BadInputError(f"{location} has no {CONFIG}.")
    return source.read(CONFIG, 0, MAX_CONFIG_BYTES)
