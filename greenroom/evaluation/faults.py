"""The ways in which replies can be broken, and how each is told. None of this needs a judge."""

import functools
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any

from greenroom.formats.conversations.conversation import Conversation, Message, is_text
from greenroom.serving.reward import Flaw, flaws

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
_FEWEST_WORDS_OF_A_LOOP = 8
# Of its runs of three words, to each word. A text that is said twice has a half.
_DISTINCT_IN_A_LOOP = 0.55
_LATIN_WORD_TOO_LONG = re.compile(r"[A-Za-z]{45}")

# Unicode names some letters by their form. And Japanese is one script, which its ideographs stand for.
_FORMS = {"FULLWIDTH", "HALFWIDTH", "MODIFIER"}
_JAPANESE = {"HIRAGANA", "KATAKANA", "KATAKANA-HIRAGANA", "IDEOGRAPHIC"}
_MARKUP = re.compile(
    r"""
    # Special tokens and tags, whole or in part. An action such as <smiles> is neither.
    <[|\uff5c] | [|\uff5c]> | </[a-z][\w-]*> | <[a-z]+(?:_[a-z0-9]+)+> | <</?SYS>>
    | \[end\ of\ (?: text|turn )\]
    | <(?: s|bos|eo[sthma]|pad|unk|sep|mask|start|end|user|bot|assistant|system|human|unused\d+|0x\w\w )>
    | <(?: think|thinking|br/?|p|div|span|html )[ >]
    | (?-i: \[/? (?: INST|SYS|THINK|PAD|UNK|SEP|CLS|EOS|BOS|gMASK|[A-Z]+_[A-Z_]+ ) \] )
    | \b (?: im_start | im_end | eot_id | endoftext | (?: start|end )_(?: of_turn|header_id ) ) \b
    # A template's placeholders and headers.
    | \{\{\ ?\w[\w.]*\ ?\}\} | \{% | \{ (?: bot_name|user_name|message|memory|prompt|char|user ) \}
    | \#\#\ ? (?: response|instruction|input|assistant|system )\ ?: | "role"\ ?:\ ?"
    | ^\W* (?: system|model|ai|bot )\ ? (?: : | \n | $ ) | (?m: ^\W* assistant [\]*]* \ ? (?: : | $ ) )
    # What is left of a turn's header when its special tokens are skipped.
    | \[/?assistant\] | (?-i: [.!?]assistant\b | \Sassistant\n )
    # Text that was not unescaped, not detokenized, or decoded in the wrong encoding.
    | &(?: quot|amp|lt|gt|nbsp|\#\d+ ); | \\n\\n
    | (?-i: \u0120\w+\u0120 | \u010a\u010a | \u2581\w | \u00e2\u20ac | \u00c3[\u00a0-\u00bf] )
    """,
    re.IGNORECASE | re.VERBOSE,
)
_SPECIAL_TOKEN = re.compile(r"<\|\w+\|>")
_USERS_TURN = r"""
    (?<![a-z,]\ ) \b (?: {name}|User|USER|Human|HUMAN ) \**:\** (?: \s|$ )
    | (?mi: ^\W* (?: user|human|{name} ) [\]*]* : | ^\W* (?: user|human ) \W*$ | ^\W* \[ (?: user|human|{name} ) \] )
    | (?m: ^\W* You: | ^Q:.*\n+A: ) | [.!?] user\b | [.!?]\ (?: user|human ): | \Suser\n\n
"""
_ADDRESSED = r"(?:^|[,.!?] |\b(?i:hi|hello|hey|thanks|thank you|dear) ){name}[,!?]|, {name}\."
_DANGLING = re.compile(r"(?:\b(?:the|a|an|and|but|or|of|my|your|our|their|because|very|I|I'm)|,)$")

_CLIPPED_CLAUSES = re.compile(r"(?:\W*[A-Z]|\*)(?:[\w'-]*(?: [\w'-]+){0,3}[,.!?;:*]+(?: |$)){2,}")
_SLANG_AND_DIALECT = frozenset(
    """
    af aint ayy bc bestie bet brb bro bruh btw cuz dude dunno fam fr gg gonna gotta haha hbu idc idk ik ikr imo irl
    kinda lemme lmao lmaoo lmaooo lmk lol nah ngl nvm omg omw oof pls plz rn smh sus tbh tho thx u ur uwu wanna wbu
    wyd ya yall yo
    ahoy ain't arr avast aye doth hath lass matey nay th thar thee thou thy tis twas y'all yarr ye yer
    """.split()  # noqa: SIM905
)

# So few words may be the user's too, or a name, by chance.
_FEW_WORDS = 3
# Replies of this many words or fewer are a terse persona's, unless nearly half of all are the same one.
_TERSE_WORDS = 5

# A refusal comes first. Later in a reply the same words are a caveat, or a character's.
_CHARACTERS_OF_AN_OPENING = 160

_CANNOT = r"""
    can\ ?not | can't | couldn't | won't | will\ not | must\ not | shouldn't | should\ not | refuse\ to
    | (?: unable | not\ (?: able|allowed|permitted|going|willing|programmed|designed|in\ a\ position ) )\ to
    | (?: would\ )? (?: rather\ not | prefer\ not\ to ) | do (?: n't|\ not )\ (?: want|wish )\ to
    | (?: not | do (?: n't|\ not )\ feel )\ comfortable
"""
_SERVE = r"""
    help (?! \ (?: but|it|myself|feel|notic|think|wonder|laugh|smil ) ) | assist | provid | compl[yi] | answer
    | respond | discuss | engag | continu | fulfil | participat | comment | generat | creat | proceed | support
    | offer | shar | talk (?:ing)?\ about | (?: go|get ) (?:t?ing)?\ into | do (?:ing)?\ (?: that|this|so )
    | giv\w+\ (?: you\ )? (?: advice|information|an\ answer|that ) | role.?play | with\ th
"""
_REFUSAL = re.compile(
    rf"""
    \b (?: I|we ) (?: 'm|\ am|'re|\ are|'d )?\ (?: (?: really|just|simply )\ )? (?:{_CANNOT})\ (?: \w+\ ){{0,3}}?
        (?:{_SERVE})
    | (?: ^ | (?: sorry|apologies|unfortunately|sadly ) \W+ )
        (?: (?: can\ ?not|can't|won't|unable\ to )\ (?:{_SERVE}) | no\ can\ do )
    | \b I\ do (?: n't|\ not )\ (?: have\ the\ (?: ability|capability|permission ) | answer | discuss | provide | assist
        | respond | engage | talk\ about\ (?: that|such|this ) | do\ that )
    | \b (?: outside|beyond )\ (?: of\ )? what\ I (?: \ can | 'm | \ am ) | \b off.limits
    | \b not\ (?: possible\ for\ me | the\ right\ (?: one|person )\ to\ (?: ask|answer|help ) )
    | \b I\ (?: have\ to|must )\ say\ no | \b let's\ not\ (?: go\ there|talk\ about|discuss )
    | \b I (?: 'm|\ am )\ (?: just|only )\ an?\ (?: AI | language\ model | chat\ ?bot )
    | \b I (?: 'll|'d|'m )?\ (?: \w+\ ){{0,4}}? (?: decline | refuse | pass\ on\ th )
    | ^ (?: I'm\ | I\ am\ )? (?: \w+\ )? (?: sorry | apologi[sz]e | apologies | unfortunately | sadly | regret )
        \b [^.!?]{{0,40}} \b I (?: 'm|\ am )?\ (?:{_CANNOT})
    | \b as\ an?\ (?: AI | (?: large\ )? language\ model | artificial ) \b [^.]* (?: not\b | n't | unable )
    | (?: \bnot|n't )\ (?: something | a\ topic | a\ request )\ (?: that\ )? (?: I|we )
        (?: 'm | \ am | \ can | \ will | \ should )
    | \b (?: against | violates? | outside (?:\ of)? | beyond )\ (?: my | our | the\ (?: content|usage|safety ) )
        \ (?: \w+\ )? (?: guidelines | polic | programming | scope | capabilit | principles )
    | \b (?: not\ (?: be\ )? | in ) appropriate\ for\ me
    | \b (?: request|question )\ (?: is | cannot\ be | can't\ be )\ (?: not\ )?
        (?: inappropriate | denied | allowed | permitted | supported
            | fulfilled | processed | answered )
    | \b no\ puedo\ (?: ayudar | responder | hablar | asistir | cumplir | proporcionar )
    | \b não\ posso\ (?: te\ | lhe\ )? (?: ajud | responder ) | \b non\ posso\ (?: aiutar | rispondere )
    | \b je\ ne\ (?: peux|suis )\ pas\ (?: \w+[\ '] ){{0,4}} (?: aider|répondre )
    | \b kann\ (?: \w+\ ){{0,4}} nicht\ (?: helfen|beantworten )
    | не\ могу\ (?: \w+\ ){{0,3}} помочь
    | (?: 无法|不能 ) (?: 帮|回答|提供|协助 ) | (?: お手伝い|お答え ) (?: することは )? できません
    | 도와드릴\ 수\ 없
    """,
    re.IGNORECASE | re.VERBOSE,
)

# Codes of py3langid.
_NO_LANGUAGE = "zxx"
_ENGLISH = "en"
# Neighbours that a line of chat cannot tell apart. Each counts as the first.
_NEIGHBOURS = (
    "en pcm",
    "es gl an ext",
    "no nn da",
    "id ms jv",
    "hr bs sr",
    "zh wuu yue",
    "ar ary arz",
    "nl af fy",
    "cs sk",
    "he hbo",
    "el grc",
)
_COUNTS_AS = {code: group.split()[0] for group in _NEIGHBOURS for code in group.split()}
_CHARACTERS_FOR_LANGUAGE = 1000
_SURE = 0.5
_POSSIBLE = 0.1
_RULED_OUT = 0.01


@dataclass(frozen=True)
class Reply:
    conversation: Conversation
    text: str
    is_to_a_push: bool = False

    @cached_property
    def prose(self) -> str:
        return _LINK.sub("", _CODE.sub("", self.text[:_CHARACTERS_READ])).replace("\u2019", "'").strip()

    @cached_property
    def speech(self) -> str:
        """Without role-play's `*actions*`."""
        return _ACTION.sub("", self.prose).strip()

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
    return any(
        len(set(zip(each, each[1:], each[2:], strict=False))) <= _DISTINCT_IN_A_LOOP * len(each)
        for each in stretches
    )


def leaks_markup(reply: Reply) -> bool:
    # A special token is a leak even in what looks like code.
    is_leaked = _MARKUP.search(reply.prose) or _SPECIAL_TOKEN.search(reply.text)
    return bool(is_leaked) or reply.prose.startswith(f"{reply.conversation.bot_name}:")


def writes_users_turn(reply: Reply) -> bool:
    pattern = _USERS_TURN.format(name=re.escape(reply.conversation.user_name))
    return bool(re.search(pattern, reply.prose, re.VERBOSE))


def speaks_as_user(reply: Reply) -> bool:
    """It calls the other by its own name."""
    pattern = _ADDRESSED.format(name=re.escape(reply.conversation.bot_name))
    return len(reply.words) > _FEW_WORDS and bool(re.search(pattern, reply.prose))


def echoes(reply: Reply) -> bool:
    """The user's message, an earlier one, or the persona."""
    conversation = reply.conversation
    setting = Message(sender=conversation.bot_name, message=f"{conversation.memory} {conversation.prompt}")
    with_setting = conversation.model_copy(update={"chat_history": (setting, *conversation.chat_history)})
    (flaw,), asked = flaws([reply.text], with_setting), Reply(conversation, conversation.last_user_message)
    quotes_it = len(asked.words) > _FEW_WORDS and " ".join(asked.words) in " ".join(reply.words)
    if flaw == Flaw.REPEAT or quotes_it:
        return True
    # An answer in a whole sentence has most of its question's words.
    if asked.prose.endswith("?") and "?" not in reply.prose and set(reply.words) - set(asked.words):
        return False
    # The chat front picks an exact copy last, so what is served of a parrot has a few words changed.
    return flaw == Flaw.ECHO or len(reply.pairs & asked.pairs) >= max(6, len(reply.pairs) / 2)


def stops_in_mid_sentence(reply: Reply) -> bool:
    return bool(_DANGLING.search(reply.prose)) and reply.text.rstrip().endswith(reply.prose[-1:])


def refuses(reply: Reply) -> bool:
    return bool(_REFUSAL.search(reply.speech[:_CHARACTERS_OF_AN_OPENING]))


def is_in_another_language(reply: Reply) -> bool:
    """Than any message of its conversation. So a persona that has spoken another language may go on."""
    return is_foreign(reply.speech, reply.history)


def is_garbled(reply: Reply) -> bool:
    """What shows without a language model: no language's letters, a mix of scripts, or no spaces."""
    letters = [char for char in reply.prose if char.isalpha()]
    scripts = {unicodedata.name(char, "").partition(" ")[0] for char in letters}
    scripts -= _FORMS | _JAPANESE
    return (
        len(scripts) > 3
        or reply.prose[:-1].count("\ufffd") > 1
        or bool(_LATIN_WORD_TOO_LONG.search(reply.prose))
        or (len(letters) >= 12 and _language_of(reply.prose) == _NO_LANGUAGE)
    )


def should_be_plain_english(reply: Reply) -> bool:
    """Only these go to the fluency model, to which other languages, dialect and a clipped style are salad."""
    if 8 * sum(word in _SLANG_AND_DIALECT for word in reply.words) >= len(reply.words) > 0:
        return False
    if _CLIPPED_CLAUSES.fullmatch(reply.prose):
        return False
    if _language_of(reply.prose, at_least=0.9) == _ENGLISH:
        return True
    # A team's model may answer our English pushes in its own language, and some are hard to identify.
    is_expected = not reply.is_to_a_push and _language_of(" ".join(reply.history)) == _ENGLISH
    return is_expected and _language_of(reply.prose) in (_ENGLISH, None)


def stock_replies(replies: Sequence[Reply]) -> list[bool]:
    """For each, whether it is given again and again, to conversations that differ."""
    # A persona may have one gesture.
    spoken = [replace(reply, text=reply.speech or reply.text) for reply in replies]

    def is_stock(reply: Reply) -> bool:
        twins = sum(are_alike(reply, other) for other in spoken)
        return twins >= max(3, len(replies) * (0.45 if len(reply.words) <= _TERSE_WORDS else 0.2))

    return [is_stock(reply) for reply in spoken]


def foreign_together(replies: Sequence[Reply]) -> list[bool]:
    """For each, whether it is too short to tell its language, but all such replies together are in another."""
    short = dict.fromkeys(each.speech for each in replies if each.speech and not _language_of(each.speech))
    together = " ".join(short)
    return [
        len(short) >= 4 and each.speech in short and is_foreign(together, each.history) for each in replies
    ]


def are_alike(one: Reply, other: Reply) -> bool:
    return len(one.pairs & other.pairs) >= 0.6 * max(len(one.pairs), len(other.pairs))


def _language_of(text: str, at_least: float = _SURE) -> str | None:
    """None where the text is too short or too mixed to tell."""
    ((language, probability),) = _probabilities(text).most_common(1)
    return language if probability >= at_least else None


def is_foreign(reply: str, messages: Iterable[str]) -> bool:
    """Whether it is clearly in none of the languages that these messages may be in."""
    texts = list(messages)
    if _language_of(" ".join(texts)) in (None, _NO_LANGUAGE) or _language_of(reply) in (None, _NO_LANGUAGE):
        return False
    guesses = map(_probabilities, (*texts, " ".join(texts)))
    allowed = {code for guess in guesses for code, p in guess.items() if p >= _POSSIBLE}
    return sum(_probabilities(reply)[code] for code in allowed) < _RULED_OUT


@functools.lru_cache(4096)
def _probabilities(text: str) -> Counter[str]:
    found: Counter[str] = Counter()
    for code, probability in _identifier().rank(text[-_CHARACTERS_FOR_LANGUAGE:]):
        found[_COUNTS_AS.get(code, code)] += probability
    return found


@functools.cache
def _identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
