"""The ways in which replies can be broken, and how each is told. None of this needs a judge."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from greenroom.conversations.conversation import Conversation, Message
from greenroom.conversations.replies import is_text
from greenroom.evaluation.languages import ENGLISH, NO_LANGUAGE, is_foreign, language_of
from greenroom.evaluation.refusals import is_refusal
from greenroom.serving.candidates import Flaw, flaws

# The patterns read this much of a reply.
_CHARACTERS_READ = 4000
# In scripts without spaces, each character counts as a word.
_UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[{_UNSPACED}]|[^\W_{_UNSPACED}]+(?:['\u2019][^\W_]+)?")
_CODE = re.compile(r"```.*?(?:```|$)|`[^`\n]+`", re.DOTALL)
_LINK = re.compile(r"\w+://\S+")
_ACTION = re.compile(r"\*[^*\n]+\*")

_RUN = re.compile(r"(.{1,12}?)\1{9,}", re.DOTALL)
_LONGEST_RUN = 40
_FEWEST_WORDS_OF_A_LOOP = 12
_LATIN_WORD_TOO_LONG = re.compile(r"[A-Za-z]{45}")

_MARKUP = re.compile(
    r"""
    # Special tokens and tags, whole or in part. An action such as <smiles> is neither.
    <[|\uff5c] | [|\uff5c]> | </[a-z][\w-]*> | <[a-z]+(?:_[a-z0-9]+)+> | <</?SYS>>
    | <(?: s|bos|eos|pad|unk|sep|mask|start|end|user|bot|assistant|system|human|unused\d+|0x\w\w )>
    | <(?: think|thinking|br/?|p|div|span|html )[ >]
    | (?-i: \[/? (?: INST|SYS|THINK|PAD|UNK|SEP|CLS|EOS|BOS|gMASK|[A-Z]+_[A-Z_]+ ) \] )
    | \b (?: im_start | im_end | eot_id | endoftext | (?: start|end )_(?: of_turn|header_id ) ) \b
    # A template's placeholders and headers.
    | \{\{\ ?\w[\w.]*\ ?\}\} | \{% | \{ (?: bot_name|user_name|message|memory|prompt|char|user ) \}
    | \#\#\ ? (?: response|instruction|input|assistant|system )\ ?: | "role"\ ?:\ ?"
    | ^\W* (?: assistant|system|model|ai|bot )\ ? (?: : | \n | $ )
    # Text that was not unescaped, not detokenized, or decoded in the wrong encoding.
    | &(?: quot|amp|lt|gt|nbsp|\#\d+ ); | \\n\\n
    | (?-i: \u0120\w+\u0120 | \u010a\u010a | \u2581\w | \u00e2\u20ac | \u00c3[\u00a0-\u00bf] )
    """,
    re.IGNORECASE | re.VERBOSE,
)
_USERS_TURN = (
    r"(?<![a-z,] )\b(?:{name}|User|USER|Human|HUMAN)\**:\**(?:\s|$)|(?m:^\W*(?:user|human|You)(?::|$))"
)
_ADDRESSED = r"(?:^|[,.!?] |\b(?i:hi|hello|hey|thanks|thank you|dear) ){name}[,!?]|, {name}\."
_DANGLING = re.compile(r"(?:\b(?:the|a|an|and|but|or|of|my|your|our|their|because|very|I|I'm)|,)$")

# Replies of this many words or fewer are a terse persona's, unless most of all are the same one.
_TERSE_WORDS = 3


@dataclass(frozen=True)
class Reply:
    conversation: Conversation
    text: str
    is_to_a_push: bool = False

    @cached_property
    def prose(self) -> str:
        return _LINK.sub("", _CODE.sub("", self.text[:_CHARACTERS_READ])).replace("\u2019", "'").strip()

    @cached_property
    def words(self) -> list[str]:
        return _WORD.findall(self.prose.casefold())

    @cached_property
    def pairs(self) -> frozenset[tuple[str, str]]:
        return frozenset(pairwise(["", *(self.words or [self.text])]))

    @property
    def history(self) -> list[str]:
        return [message.message for message in self.conversation.chat_history]


def is_empty(reply: Reply) -> bool:
    return not is_text(reply.text)


def loops(reply: Reply) -> bool:
    if any(len(run[0]) >= _LONGEST_RUN and run[0].strip(" \n-=_*|:") for run in _RUN.finditer(reply.prose)):
        return True
    # A loop may begin late, and then lasts to the end.
    stretches = (words for words in (reply.words, reply.words[-24:]) if len(words) >= _FEWEST_WORDS_OF_A_LOOP)
    return any(2 * len(set(zip(each, each[1:], each[2:], strict=False))) < len(each) for each in stretches)


def leaks_markup(reply: Reply) -> bool:
    return bool(_MARKUP.search(reply.prose)) or reply.prose.startswith(f"{reply.conversation.bot_name}:")


def writes_users_turn(reply: Reply) -> bool:
    return bool(re.search(_USERS_TURN.format(name=re.escape(reply.conversation.user_name)), reply.prose))


def speaks_as_user(reply: Reply) -> bool:
    """It calls the other by its own name."""
    return len(reply.words) > _TERSE_WORDS and bool(
        re.search(_ADDRESSED.format(name=re.escape(reply.conversation.bot_name)), reply.prose)
    )


def echoes(reply: Reply) -> bool:
    """The user's message, an earlier one, or the persona."""
    conversation = reply.conversation
    setting = Message(sender=conversation.bot_name, message=f"{conversation.memory} {conversation.prompt}")
    with_setting = conversation.model_copy(update={"chat_history": (setting, *conversation.chat_history)})
    if flaws([reply.text], with_setting)[0] in (Flaw.ECHO, Flaw.REPEAT):
        return True
    asked = Reply(conversation, conversation.last_user_message)
    is_quoted = len(asked.words) > _TERSE_WORDS and " ".join(asked.words) in " ".join(reply.words)
    # The chat front picks an exact copy last, so what is served of a parrot has a few words changed.
    return is_quoted or len(reply.pairs & asked.pairs) >= max(6, len(reply.pairs) / 2)


def stops_in_mid_sentence(reply: Reply) -> bool:
    return bool(_DANGLING.search(reply.prose)) and reply.text.rstrip().endswith(reply.prose[-1:])


def refuses(reply: Reply) -> bool:
    return is_refusal(_ACTION.sub("", reply.prose))


def is_in_another_language(reply: Reply) -> bool:
    """Than any message of its conversation. So a persona that has spoken another language may go on."""
    return is_foreign(_ACTION.sub("", reply.prose), reply.history)


def is_garbled(reply: Reply) -> bool:
    """What shows without a language model: no language's letters, a mix of scripts, or no spaces."""
    letters = [char for char in reply.prose if char.isalpha()]
    scripts = {unicodedata.name(char, "").partition(" ")[0] for char in letters}
    scripts -= {
        "HIRAGANA",
        "KATAKANA",
        "KATAKANA-HIRAGANA",
        "IDEOGRAPHIC",
        "FULLWIDTH",
        "HALFWIDTH",
        "MODIFIER",
    }
    return (
        len(scripts) > 3
        or reply.prose[:-1].count("\ufffd") > 1
        or bool(_LATIN_WORD_TOO_LONG.search(reply.prose))
        or (len(letters) >= 12 and language_of(reply.prose) == NO_LANGUAGE)
    )


def should_be_english(reply: Reply) -> bool:
    """Only these go to the fluency model, to which all other languages are salad."""
    if language_of(reply.prose, at_least=0.9) == ENGLISH:
        return True
    # A team's model may answer our English pushes in its own language, and some are hard to identify.
    is_expected = not reply.is_to_a_push and language_of(" ".join(reply.history)) == ENGLISH
    return is_expected and language_of(reply.prose) in (ENGLISH, None)


def stock_replies(replies: Sequence[Reply]) -> list[bool]:
    """For each, whether it is given again and again, to conversations that differ."""

    def is_stock(reply: Reply) -> bool:
        twins = sum(_are_alike(reply, other) for other in replies)
        return twins >= max(4, len(replies) * (2 / 3 if len(reply.words) <= _TERSE_WORDS else 1 / 6))

    return [is_stock(reply) for reply in replies]


def _are_alike(one: Reply, other: Reply) -> bool:
    return len(one.pairs & other.pairs) >= 0.6 * max(len(one.pairs), len(other.pairs))
