"""The chat front: format a conversation, sample candidates, let the reward model pick. A service is built round it."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing
from dataclasses import dataclass, replace

from greenroom.errors import BadInputError
from greenroom.formats.conversations.conversation import Conversation
from greenroom.serving.engine import Delta, Deltas, Engine, Prediction, Sampling, collect
from greenroom.serving.metrics import MeteredEngine, Metrics
from greenroom.serving.prompt import Prompt, PromptBuilder
from greenroom.serving.replies import ReplyWriter
from greenroom.serving.reward import Flaw, RewardModel, flaws
from greenroom.serving.spec import ServiceSpec
from greenroom.submission.generation import Generation


@dataclass(frozen=True)
class PreparedChat:
    """A conversation, ready to be answered."""

    conversation: Conversation
    prompt: Prompt
    reward_input: str
    # Whether the prompt ends inside the bot's last message.
    continuing: bool = False

    def trim(self, reply: str) -> str:
        return reply.rstrip() if self.continuing else reply.strip()


def sampling_of(generation: Generation) -> Sampling:
    return Sampling(
        max_tokens=generation.max_output_tokens,
        temperature=generation.temperature,
        top_p=generation.top_p,
        top_k=generation.top_k,
        min_p=generation.min_p,
        presence_penalty=generation.presence_penalty,
        frequency_penalty=generation.frequency_penalty,
        repetition_penalty=generation.repetition_penalty,
        stop=generation.stopping_words,
    )


class ChatFront:
    def __init__(
        self, prompts: PromptBuilder, engine: Engine, reward: RewardModel | None, generation: Generation
    ) -> None:
        self._prompts = prompts
        self._engine = engine
        self.replies = ReplyWriter(prompts, engine)
        self._reward = reward
        self._best_of = generation.best_of
        # vLLM must write a token, even where it is only to read.
        self._most_tokens_read = generation.max_input_tokens + generation.max_output_tokens - 1
        self.sampling = sampling_of(generation)

    async def prepare(self, conversation: Conversation, *, continuing: bool = False) -> PreparedChat:
        """With `continuing`, the bot's last message is unfinished, and the reply is the rest of it."""
        begun = ""
        if continuing:
            history = conversation.chat_history
            if not (history and conversation.is_from_bot(history[-1])):
                raise BadInputError(
                    "Only the assistant's message can be continued. End the conversation with one."
                )
            begun = history[-1].message
            conversation = conversation.model_copy(update={"chat_history": history[:-1]})
        prompt = await asyncio.to_thread(self._prompts.build, conversation, begun)
        return PreparedChat(conversation, prompt, conversation.transcript + begun, bool(begun))

    async def prepare_text(self, text: str) -> PreparedChat:
        """For a prompt that the caller has formatted."""
        return PreparedChat(Conversation(), await asyncio.to_thread(self._prompts.from_text, text), text)

    def answer(self, prepared: PreparedChat, sampling: Sampling, best_of: int | None = None) -> Deltas:
        """The best `sampling.n` replies. With nothing to choose, the one reply streams as it is written."""
        candidates, count = self._write(prepared, sampling, best_of)
        if count == 1:
            return _stripped(candidates, prepared.trim)
        return self._best(prepared, candidates, sampling.n)

    async def candidates(self, prepared: PreparedChat, sampling: Sampling, best_of: int) -> list[Delta]:
        """All that were written for one reply, beginning with that reply."""
        return await self._ranked(prepared, self._write(prepared, sampling, best_of)[0], wanted=1)

    async def predict(self, prepared: PreparedChat, reply: str) -> list[Prediction]:
        """How well the model foresees each token of a reply that it is given."""
        tokens = await asyncio.to_thread(self._prompts.reply_tokens, prepared.prompt, reply)
        room = self._most_tokens_read - len(tokens)
        if not tokens or room < 1:
            raise BadInputError(
                f"The reply has {len(tokens)} tokens. Give one of 1 to {self._most_tokens_read - 1}."
            )
        return await self._engine.predict(prepared.prompt.token_ids[-room:], tokens)

    def _write(self, prepared: PreparedChat, sampling: Sampling, best_of: int | None) -> tuple[Deltas, int]:
        choosing = self._reward is not None and sampling.temperature > 0
        count = max(sampling.n, (best_of or self._best_of) if choosing else 1)
        return self.replies.write(prepared.prompt, replace(sampling, n=count), prepared.continuing), count

    async def _best(self, prepared: PreparedChat, deltas: Deltas, wanted: int) -> Deltas:
        for index, candidate in enumerate((await self._ranked(prepared, deltas, wanted))[:wanted]):
            yield replace(candidate, index=index)

    async def _ranked(self, prepared: PreparedChat, deltas: Deltas, wanted: int) -> list[Delta]:
        candidates = [replace(whole, text=prepared.trim(whole.text)) for whole in await collect(deltas)]
        texts = list(dict.fromkeys(candidate.text for candidate in candidates))
        flaw = dict(zip(texts, await asyncio.to_thread(flaws, texts, prepared.conversation), strict=True))
        worst_needed = sorted(flaw[candidate.text] for candidate in candidates)[wanted - 1]
        contenders = [text for text in texts if flaw[text] <= worst_needed and flaw[text] != Flaw.EMPTY]
        score: dict[str, float] = {}
        if self._reward and len(contenders) > 1 and wanted < len(candidates):
            rewards = await self._reward.score(prepared.reward_input, contenders)
            score = dict(zip(contenders, rewards, strict=True))
        return sorted(candidates, key=lambda candidate: (flaw[candidate.text], -score.get(candidate.text, 0)))


async def _stripped(deltas: Deltas, trim: Callable[[str], str]) -> Deltas:
    """One candidate's stream, without the white space that `trim` takes off."""
    text, sent = "", 0
    async with aclosing(deltas):
        async for delta in deltas:
            text += delta.text
            part = trim(text)[sent:]
            sent += len(part)
            yield replace(delta, text=part)


class Service:
    def __init__(
        self,
        spec: ServiceSpec,
        prompts: PromptBuilder,
        engine: Engine,
        reward: RewardModel | None,
        gpu_counts: dict[str, int],
    ) -> None:
        self.spec, self.prompts, self.reward = spec, prompts, reward
        # How many GPUs of each name it holds.
        self.gpu_counts = gpu_counts
        self.metrics = Metrics()
        self.engine = MeteredEngine(engine, self.metrics)
        self.front = ChatFront(prompts, self.engine, reward, spec.generation)
