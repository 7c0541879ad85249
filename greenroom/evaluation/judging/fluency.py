"""A small language model tells sentences from word salad: a sentence is far likelier than its words shuffled.

That holds for shouting and rare names too, which are unlikely in any order. The bounds were chosen for
distilgpt2.
"""

import random
from collections.abc import Sequence
from statistics import fmean

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from greenroom.evaluation.judging.judge import JudgeInput
from greenroom.evaluation.judging.source import JudgeSource
from greenroom.system.devices import choose_device

# A reply can decay as it goes on, so the end of a long one is read as well as its start.
_WORDS_READ = 20
_TOKENS_READ = 96
_FEWEST_WORDS_TO_SHUFFLE = 5
# In nats. English gains about 4 a word from its order, and has a loss of about 4 a token.
_LEAST_GAIN = 1.3
_SUSPECT_LOSS = 5.5
# A text that is too short to shuffle is salad only if it is this unlikely.
_HOPELESS_LOSS = 9
_FEWEST_TOKENS = 4


class FluencyModel:
    def __init__(self, source: JudgeSource) -> None:
        self.name = source.name
        self._tokenizer = AutoTokenizer.from_pretrained(
            source.folder, trust_remote_code=False, split_special_tokens=True
        )
        self._model = AutoModelForCausalLM.from_pretrained(
            source.folder, dtype=torch.float32, use_safetensors=True, trust_remote_code=False
        )
        torch.nn.Module.to(self._model, choose_device())

    def rate(self, inputs: Sequence[JudgeInput]) -> list[float]:
        """1 for each reply that may be language, and 0 for salad."""
        return [float(not any(map(self._is_salad, _start_and_end(each.reply.split())))) for each in inputs]

    def _is_salad(self, words: list[str]) -> bool:
        losses = self._losses(words)
        if len(losses) < _FEWEST_TOKENS or fmean(losses) < _SUSPECT_LOSS:
            return False
        if len(words) < _FEWEST_WORDS_TO_SHUFFLE:
            return fmean(losses) > _HOPELESS_LOSS
        # The ends stay, as even salad may open with a capital and close with a full stop.
        first, *middle, last = words
        draw = random.Random(0)
        shuffled = [sum(self._losses([first, *draw.sample(middle, len(middle)), last])) for _ in range(3)]
        return fmean(shuffled) - sum(losses) < _LEAST_GAIN * len(middle)

    @torch.inference_mode()
    def _losses(self, words: list[str]) -> list[float]:
        tokens = self._tokenizer.encode(" ".join(words), add_special_tokens=False, verbose=False)
        opening = self._tokenizer.bos_token_id or self._tokenizer.eos_token_id or 0
        ids = torch.tensor([opening, *tokens[:_TOKENS_READ]], device=self._model.device)
        logits = self._model(ids[None], use_cache=False).logits[0, :-1]
        return torch.nn.functional.cross_entropy(logits, ids[1:], reduction="none").tolist()


def _start_and_end(words: list[str]) -> list[list[str]]:
    return [words[:_WORDS_READ], *([words[-_WORDS_READ:]] if len(words) > 1.5 * _WORDS_READ else [])]
