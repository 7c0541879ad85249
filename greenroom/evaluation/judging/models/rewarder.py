"""A reward model in the child process, for the preference judge."""

import asyncio
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

from greenroom.devices import choose_device
from greenroom.evaluation.judging.judge import Remark
from greenroom.evaluation.judging.models.source import JudgeSource

_RERANKER = re.compile(r"marco|rerank|stsb", re.IGNORECASE)


class Rewarder:
    """Any model that could pick a service's replies, read as the chat front would read it."""

    def __init__(self, source: JudgeSource) -> None:
        # This brings in the service, which the other judges do without.
        from greenroom.serving.loading import load_reward_model
        from greenroom.serving.relevance import Relevance

        self.name = source.name
        self._model = load_reward_model(str(source.folder), choose_device(), ThreadPoolExecutor(1))
        # A search engine's reranker is a classifier like any other, and only its name tells.
        self.measures_relevance = isinstance(self._model, Relevance) or bool(_RERANKER.search(source.name))

    def rate(self, remarks: Sequence[Remark]) -> list[float]:
        return [
            reward
            for context, alike in groupby(remarks, key=lambda remark: remark.context)
            for reward in asyncio.run(self._model.score(context, [remark.reply for remark in alike]))
        ]
