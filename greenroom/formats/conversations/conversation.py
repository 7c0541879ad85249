"""A conversation so far, waiting for the bot's next message."""

import re
import unicodedata

from greenroom.formats.schema import FrozenModel

_MARKUP = re.compile(r"<think>.*?(?:</think>|$)|<[^<>\s]{1,40}>|\[/?INST\]|\ufffd", re.DOTALL)


class Message(FrozenModel):
    sender: str
    message: str


class Conversation(FrozenModel):
    memory: str = ""
    prompt: str = ""
    chat_history: tuple[Message, ...] = ()
    bot_name: str = "Bot"
    user_name: str = "User"

    def is_from_bot(self, message: Message) -> bool:
        return message.sender == self.bot_name

    def with_message(self, text: str, *, from_bot: bool = False) -> "Conversation":
        message = Message(sender=self.bot_name if from_bot else self.user_name, message=text)
        return self.model_copy(update={"chat_history": (*self.chat_history, message)})

    @property
    def last_user_message(self) -> str:
        return next((m.message for m in reversed(self.chat_history) if not self.is_from_bot(m)), "")

    @property
    def transcript(self) -> str:
        """As plain text, up to where the bot's next message begins."""
        lines = [f"{message.sender}: {message.message}" for message in self.chat_history]
        return "\n".join(filter(None, [self.memory, self.prompt, *lines, f"{self.bot_name}: "]))

    @property
    def turns(self) -> list[dict[str, str]]:
        """The history, as chat templates and OpenAI's routes take it."""
        return [
            {"role": "assistant" if self.is_from_bot(message) else "user", "content": message.message}
            for message in self.chat_history
        ]

    def as_chat(self, separator: str = "\n\n") -> list[dict[str, str]]:
        """The turns, after a system turn with the memory and the prompt if there is either."""
        setting = separator.join(filter(None, (self.memory, self.prompt)))
        return [{"role": "system", "content": setting}, *self.turns] if setting else self.turns


def is_text(reply: str) -> bool:
    """Whether there is a letter, a digit or an emoji outside markup. Broken weights often give `!!!!`."""
    return any(char.isalnum() or unicodedata.category(char) == "So" for char in _MARKUP.sub("", reply))
