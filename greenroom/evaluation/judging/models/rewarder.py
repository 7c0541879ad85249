"""A reward model in the child process, for the preference judge."""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

from greenroom.devices import choose_device
from greenroom.evaluation.judging.judge import Remark
from greenroom.evaluation.judging.models.source import JudgeSource


class Rewarder:
    """Any model that could pick a service's replies, read as the chat front would read it."""

    def __init__(self, source: JudgeSource) -> None:
        # This brings in the service, which the other judges do without.
        from greenroom.serving.loading import load_reward_model

        self.name = source.name
        self._model = load_reward_model(str(source.folder), choose_device(), ThreadPoolExecutor(1))

    def rate(self, remarks: Sequence[Remark]) -> list[float]:
        return [
            reward
            for context, alike in groupby(remarks, key=lambda remark: remark.context)
            for reward in asyncio.run(self._model.score(context, [remark.reply for remark in alike]))
        ]
