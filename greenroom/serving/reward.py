"""The seam between the chat front and whatever ranks its candidates."""

from collections.abc import Sequence
from typing import Protocol

# A reward model reads this much of the end of conversation and candidate.
LAST_TOKENS = 256


def ending(text: str, tokens: int = LAST_TOKENS) -> str:
    """No token has 32 characters, so the cut changes nothing but the time spent on a huge text."""
    return text[-32 * tokens :]


def is_embedding_model(architectures: Sequence[str] | None) -> bool:
    """An encoder such as BertModel, which scores by relevance. Any other must be a classifier."""
    # Many, as all-mpnet-base-v2, still name the head that they were pretrained with.
    bare = ("Model", "ForMaskedLM", "ForPreTraining")
    return any(name.endswith(bare) and "Head" not in name for name in architectures or ())


class RewardModel(Protocol):
    async def score(self, context: str, candidates: Sequence[str]) -> list[float]:
        """How good each candidate is as the next message after `context`. Higher is better."""
