"""Which language a reply is in, and which its conversation allows."""

import functools
from collections import Counter
from collections.abc import Iterable
from typing import Any

NO_LANGUAGE = "zxx"
ENGLISH = "en"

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
_CHARACTERS_READ = 1000
_SURE = 0.5
_POSSIBLE = 0.1
_RULED_OUT = 0.01


def language_of(text: str, at_least: float = _SURE) -> str | None:
    """None where the text is too short or too mixed to tell."""
    ((language, probability),) = _probabilities(text).most_common(1)
    return language if probability >= at_least else None


def is_foreign(reply: str, messages: Iterable[str]) -> bool:
    """Whether it is clearly in none of the languages that these messages may be in."""
    texts = list(messages)
    if language_of(" ".join(texts)) in (None, NO_LANGUAGE) or language_of(reply) in (None, NO_LANGUAGE):
        return False
    allowed = {
        code
        for text in (*texts, " ".join(texts))
        for code, p in _probabilities(text).items()
        if p >= _POSSIBLE
    }
    return sum(_probabilities(reply)[code] for code in allowed) < _RULED_OUT


@functools.lru_cache(4096)
def _probabilities(text: str) -> Counter[str]:
    found: Counter[str] = Counter()
    for code, probability in _identifier().rank(text[-_CHARACTERS_READ:]):
        found[_COUNTS_AS.get(code, code)] += probability
    return found


@functools.cache
def _identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)
