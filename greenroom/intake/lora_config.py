"""adapter_config.json: which adapters can be merged, and by what factor."""

import math
import time
from functools import cached_property
from typing import Any

import regex
from pydantic import ConfigDict

from greenroom.errors import BadInputError
from greenroom.hub.source import ADAPTER_CONFIG
from greenroom.schema import Value, parse

MERGE_IT_YOURSELF = "Merge it with peft's merge_and_unload(), and submit the result."

# The others change the base's weights before training, so the adapter no longer fits the base that it names.
_INITS_THAT_KEEP_THE_BASE = (None, True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
_UNMERGED_VARIANTS = (
    "arrow_config", "kasa_config", "layer_replication", "megatron_config", "monteclora_config",
    "target_parameters", "trainable_token_indices", "use_bdlora", "use_qalora",
)  # fmt: skip
_MAX_PATTERN_CHARACTERS = 1000
_MAX_PATTERN_SECONDS = 2
# regex unrolls a counted repeat while it compiles, which no timeout covers.
_COUNTED_REPEAT = regex.compile(r"\{[^}]*\d\d|\{[^{]*\{[^{]*\{")


class LoraConfig(Value):
    """With peft's defaults."""

    model_config = ConfigDict(allow_inf_nan=False)

    r: int = 8
    lora_alpha: float = 8
    use_rslora: bool = False
    use_dora: bool = False
    rank_pattern: dict[str, int] = {}  # noqa: RUF012
    alpha_pattern: dict[str, float] = {}  # noqa: RUF012
    modules_to_save: tuple[str, ...] = ()
    ensure_weight_tying: bool = False

    @classmethod
    def of(cls, settings: dict[str, Any]) -> "LoraConfig":
        if (kind := str(settings.get("peft_type", "LORA")).upper()) != "LORA":
            raise BadInputError(
                f"The adapter is of the type {kind:.40}, and only LoRA is merged. Submit a whole model."
            )
        if (task := settings.get("task_type")) not in (None, "CAUSAL_LM"):
            raise BadInputError(
                f"The adapter is for {task!s:.40}, so it cannot chat. Submit a CAUSAL_LM one."
            )
        if settings.get("alora_invocation_tokens"):
            raise BadInputError(
                "An activated LoRA applies only after its invocation tokens, so no merged model equals it. "
                "Submit a plain LoRA."
            )
        if (init := settings.get("init_lora_weights")) not in _INITS_THAT_KEEP_THE_BASE:
            raise BadInputError(
                f"The adapter began as {init!s:.40}, which changes the base's weights too. {MERGE_IT_YOURSELF}"
            )
        if variants := [key for key in _UNMERGED_VARIANTS if settings.get(key)]:
            raise BadInputError(f"The adapter uses {variants[0]}, which we do not merge. {MERGE_IT_YOURSELF}")
        return parse(
            cls, {key: value for key, value in settings.items() if value is not None}, ADAPTER_CONFIG
        )

    def rank(self, module: str) -> int:
        return self.rank_pattern.get(self._matcher.first(self.rank_pattern, module), self.r)

    def scale(self, module: str) -> float:
        alpha = self.alpha_pattern.get(self._matcher.first(self.alpha_pattern, module), self.lora_alpha)
        return alpha / (math.sqrt(self.rank(module)) if self.use_rslora else self.rank(module))

    def saves_a_copy_of(self, module: str) -> bool:
        return module.endswith(self.modules_to_save)

    @cached_property
    def _matcher(self) -> "_Matcher":
        return _Matcher()


class _Matcher:
    """A pattern is a stranger's regular expression for the end of a module's name, so all share a time limit."""

    def __init__(self) -> None:
        self._compiled: dict[str, Any] = {}
        self._end = time.thread_time() + _MAX_PATTERN_SECONDS

    def first(self, patterns: dict[str, Any], module: str) -> str:
        for pattern in patterns:
            try:
                if self._matches(pattern, module):
                    return pattern
            except (regex.error, TimeoutError, RecursionError) as error:
                raise BadInputError(
                    f"{ADAPTER_CONFIG} has the pattern {pattern!r:.80}, which cannot be used ({error}). "
                    "Name the modules plainly."
                ) from None
        return module

    def _matches(self, pattern: str, module: str) -> bool:
        if pattern not in self._compiled:
            if len(pattern) > _MAX_PATTERN_CHARACTERS:
                raise regex.error(f"it is over the limit of {_MAX_PATTERN_CHARACTERS:,} characters")
            if _COUNTED_REPEAT.search(pattern):
                raise regex.error("it repeats too often")
            self._compiled[pattern] = regex.compile(rf"(?:^|\.)(?:{pattern})$")
        if time.thread_time() > self._end:
            raise TimeoutError(f"matching takes over {_MAX_PATTERN_SECONDS} s")
        return bool(self._compiled[pattern].search(module, timeout=_MAX_PATTERN_SECONDS))
