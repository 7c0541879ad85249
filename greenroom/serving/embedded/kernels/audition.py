"""Whether a model may have the mixed products: it reads a sample with them and without."""

import logging
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor
from transformers import PreTrainedModel, PreTrainedTokenizerBase

from greenroom.quantization.chats import calibration_chats
from greenroom.serving.embedded.kernels.choice import one_digit_product
from greenroom.serving.embedded.kernels.mixing import Weights, energy
from greenroom.serving.embedded.kernels.stack import Product, Stack

logger = logging.getLogger(__name__)

_SAMPLE_TOKENS = 192
# We promise 0.01 on any chat, and the sample is only one.
_MOST_ADDED_KL = 0.007


def sample_tokens(tokenizer: PreTrainedTokenizerBase, context: int | None) -> list[int]:
    turns = (
        f"{turn['role'].title()}: {turn['content']}" for chat in calibration_chats()[:3] for turn in chat
    )
    tokens: list[int] = tokenizer.encode("\n".join(turns), verbose=False)
    return tokens[:_SAMPLE_TOKENS][:context]


def audition(model: PreTrainedModel, stored: Mapping[Stack, Weights], sample: Sequence[int]) -> set[Stack]:
    """The stacks come with exact products. Those that are returned have a mixed one; the others are as they were."""
    # The mix is fitted to the first third of the sample, and judged on the rest.
    fitted = len(sample) // 3
    exact = {stack: stack.product for stack in stored}
    energies: dict[Stack, Tensor] = {}

    def listening(stack: Stack) -> Product:
        def product(rows: Tensor) -> Tensor:
            energies[stack] = energy(rows[:fitted])
            return exact[stack](rows)

        return product

    def predictions(products: Mapping[Stack, Product]) -> Tensor:
        _install({**exact, **products})
        logits: Tensor = model(input_ids=torch.tensor([sample]), use_cache=False).logits
        return logits[0, fitted:].float().log_softmax(-1)

    expected = predictions({stack: listening(stack) for stack in stored})
    mixed = {
        stack: product
        for stack, input_energy in energies.items()
        if (product := one_digit_product(stored[stack], input_energy))
    }
    added = float((expected.exp() * (expected - predictions(mixed))).sum(-1).mean())
    if mixed and added <= _MOST_ADDED_KL:
        logger.info("The layers' inputs are rounded to 8 bits, which adds %.4f of KL.", added)
        return set(mixed)
    logger.info("The layers' inputs keep more than 8 bits, which is slower (%.4f of KL is at stake).", added)
    _install(exact)
    return set()


def _install(products: Mapping[Stack, Product]) -> None:
    for stack, product in products.items():
        stack.product = product
