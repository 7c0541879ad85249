"""What kind of model a config describes."""

import warnings
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from greenroom.errors import BadInputError

MAX_LAYERS = 2000


def build_skeleton(config: dict[str, Any]) -> transformers.PreTrainedModel:
    """The model on the meta device: every shape, and no weight."""
    _refuse_other_kinds(config)
    _refuse_endless(config)
    settings = {key: value for key, value in config.items() if key not in ("quantization_config", "auto_map")}
    try:
        with torch.device("meta"), warnings.catch_warnings(action="ignore"):
            described = transformers.AutoConfig.for_model(**settings)
            # The config does not get to pick attention code, which could come from another repo.
            skeleton: transformers.PreTrainedModel = transformers.AutoModelForCausalLM.from_config(
                described, trust_remote_code=False, attn_implementation="eager"
            )
    except Exception as error:
        raise BadInputError(
            f"config.json does not describe a model that transformers can build: {error}"
        ) from error
    return skeleton


def embedding_rows(skeleton: transformers.PreTrainedModel) -> int:
    return int(skeleton.get_input_embeddings().get_parameter("weight").shape[0])


def _refuse_endless(config: dict[str, Any]) -> None:
    """Before transformers sees it: some families make a list with an entry for each layer."""
    for section in (config, *(value for value in config.values() if isinstance(value, dict))):
        for key in ("num_hidden_layers", "num_layers", "n_layer", "n_layers"):
            if isinstance(layers := section.get(key), int) and layers > MAX_LAYERS:
                raise BadInputError(
                    f"config.json describes {layers:,} layers, over the limit of {MAX_LAYERS:,}. Correct {key}."
                )


def _refuse_other_kinds(config: dict[str, Any]) -> None:
    model_type = str(config.get("model_type"))
    if "transformers_weights" in config:
        raise BadInputError(
            "config.json names a file of its own for the weights (transformers_weights). Delete the key, "
            "and give the model as save_pretrained() writes it."
        )
    if model_type not in transformers.CONFIG_MAPPING:
        if "auto_map" in config:
            raise BadInputError(
                f"The model type {model_type!r} needs the repo's own code, which Greenroom never runs. "
                "Submit a model of a type that transformers has."
            )
        raise BadInputError(
            f"transformers {transformers.__version__} does not know the model_type {model_type!r} of config.json."
        )
    listed = config.get("architectures")
    architectures = [str(name) for name in listed] if isinstance(listed, list) else []
    generates = not architectures or any(
        name.endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")) for name in architectures
    )
    if (
        model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        or config.get("is_encoder_decoder")
        or not generates
    ):
        raise BadInputError(
            f"This is a {', '.join(architectures) or model_type}, not a causal language model, so it cannot chat. "
            "Submit a decoder-only model with its language-model head."
        )
