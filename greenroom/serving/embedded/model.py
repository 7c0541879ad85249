"""Loading a model folder for inference."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel, PreTrainedTokenizerBase

from greenroom.errors import BadInputError
from greenroom.serving.column_order import lay_out_for_inference
from greenroom.serving.embedded.layers import put_on_kernels
from greenroom.serving.spec import weight_bytes
from greenroom.system.devices import fastest_dtype

# Up to this size float32 is affordable, and with it batching does not change a greedy reply.
_SMALL_MODEL_BYTES = 512 * 2**20


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: PreTrainedTokenizerBase
    size: int
    end_tokens: frozenset[int]
    special_tokens: dict[int, str]


def load_model(folder: Path, device: torch.device, *, exact: bool = False) -> PreTrainedModel:
    """`exact` leaves out the kernels that round their input."""
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    result: Any = AutoModelForCausalLM.from_pretrained(
        folder,
        config=config,
        dtype=_dtype(folder, device, config.dtype),
        trust_remote_code=False,
        weights_only=True,
        output_loading_info=True,
    )
    model, report = result
    if missing := sorted(report["missing_keys"]):
        raise BadInputError(
            f"{folder} lacks {len(missing)} of the model's tensors, such as {missing[0]}. "
            "Serve a complete causal language model."
        )
    loaded: PreTrainedModel = model.to(device)
    put_on_kernels(loaded, exact=exact)
    lay_out_for_inference(loaded)
    return loaded


def read_vocabulary(folder: Path, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> Vocabulary:
    config = model.config.get_text_config()
    declared = [tokenizer.eos_token_id, getattr(config, "eos_token_id", None)]
    if (path := folder / "generation_config.json").exists():
        declared.append(json.loads(path.read_bytes()).get("eos_token_id"))
    ends = {token for ids in declared for token in (ids if isinstance(ids, list) else [ids])}
    return Vocabulary(
        tokenizer,
        config.vocab_size,
        end_tokens=frozenset(token for token in ends if token is not None and 0 <= token < config.vocab_size),
        special_tokens={i: t.content for i, t in tokenizer.added_tokens_decoder.items() if t.special},
    )


def _dtype(folder: Path, device: torch.device, stored: object) -> torch.dtype | str:
    if device.type == "cuda":
        return "auto"
    small = weight_bytes(folder) <= _SMALL_MODEL_BYTES
    return fastest_dtype(device) if stored == torch.bfloat16 and not small else torch.float32
