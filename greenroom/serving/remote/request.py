"""Sampling as the body of a completions request."""

from collections.abc import Mapping, Sequence
from typing import Any

from greenroom.serving.engine import Sampling, check_tokens

# vLLM refuses more. The rest are applied to its stream.
_MOST_STOP_STRINGS = 4
# vLLM adds each candidate's index to the seed, and its engine dies if the sum does not fit in 63 bits.
_SEEDS = 2**62


def completion_body(
    model: str,
    prompt: Sequence[int],
    sampling: Sampling,
    special_tokens: Mapping[str, int],
    vocabulary_size: int,
) -> dict[str, Any]:
    """The prompt goes as tokens, so that the engine adds no second BOS."""
    check_tokens(prompt, sampling, vocabulary_size)
    body = {
        "model": model,
        "prompt": list(prompt),
        "stream": True,
        "stream_options": {"include_usage": True},
        # These go even at their defaults, as each engine has defaults of its own.
        "n": sampling.n,
        "max_tokens": sampling.max_tokens,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k if 0 < sampling.top_k < vocabulary_size else 0,
        "min_p": sampling.min_p,
        "presence_penalty": sampling.presence_penalty,
        "frequency_penalty": sampling.frequency_penalty,
        "repetition_penalty": sampling.repetition_penalty,
    }
    if sampling.seed is not None:
        body["seed"] = sampling.seed % _SEEDS
    # An engine leaves special tokens out of its text, where no stop string would ever find them.
    stop_tokens = [special_tokens[stop] for stop in sampling.stop if stop in special_tokens]
    optional: dict[str, object] = {
        "min_tokens": sampling.min_tokens,
        "cache_salt": sampling.cache_salt,
        "ignore_eos": sampling.ignore_eos,
        "logit_bias": {str(token): bias for token, bias in sampling.logit_bias.items()},
        "stop_token_ids": [*sampling.stop_token_ids, *stop_tokens],
    }
    if awaited_special_tokens(sampling, special_tokens):
        # With no stop string the engine holds no text back, so each special token arrives whole.
        body |= {"skip_special_tokens": False, "spaces_between_special_tokens": False}
    else:
        optional["stop"] = [stop for stop in sampling.stop if stop not in special_tokens][:_MOST_STOP_STRINGS]
    return body | {name: value for name, value in optional.items() if value}


def awaited_special_tokens(sampling: Sampling, special_tokens: Mapping[str, int]) -> set[str]:
    """Those that are a part of some stop string, as in `<|im_start|>user`."""
    longer = [stop for stop in sampling.stop if stop not in special_tokens]
    return {token for token in special_tokens if any(token in stop for stop in longer)}
