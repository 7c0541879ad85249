"""One battle, from a request's body or a file's row."""

import re
from dataclasses import dataclass

from greenroom.conversations.records import RecordError, as_fields, fold

TEXT_KEYS = ("prompt", "chosen", "rejected")
KEYS = ("winner", "loser", "battle_id", "model_a", "model_b", *TEXT_KEYS)

_LONGEST_ID = 200
# As `tie` or `tie (bothbad)`. An id may begin with the same letters, but has a digit in its version.
_TIE = re.compile(r"(tie|draw|both[\W_]*bad)\D*")


@dataclass(frozen=True, slots=True)
class Battle:
    winner: str
    loser: str
    battle_id: str | None = None
    # What was asked, and the two replies: TEXT_KEYS, as preference trainers read them.
    texts: dict[str, object] | None = None


def to_battle(record: object) -> Battle | None:
    """None for a tie, which only the form with `model_a` and `model_b` can state."""
    if not isinstance(record, dict):
        raise RecordError(f"a battle should be an object with winner and loser, not {record!r:.60}.")
    fields = {key: value for key, value in as_fields(record, "a battle").items() if value not in (None, "")}
    winner = _name(fields, "winner").lower()
    if "loser" not in fields and ("model_a" in fields or "model_b" in fields):
        if _TIE.fullmatch(winner):
            return None
        winner, loser = _sides(winner, _name(fields, "model_a").lower(), _name(fields, "model_b").lower())
    else:
        loser = _name(fields, "loser").lower()
    battle_id = _battle_id(fields) if "battle_id" in fields else None
    has_texts = all(key in fields for key in TEXT_KEYS)
    return Battle(winner, loser, battle_id, {key: fields[key] for key in TEXT_KEYS} if has_texts else None)


def _battle_id(fields: dict[str, object]) -> str:
    """A data frame saves the id 12 as 12.0, which must not count again."""
    return re.sub(r"^(\d+)\.0$", r"\1", _name(fields, "battle_id"))


def _sides(winner: str, a: str, b: str) -> tuple[str, str]:
    if winner == a or fold(winner) in ("a", "model_a"):
        return a, b
    if winner == b or fold(winner) in ("b", "model_b"):
        return b, a
    raise RecordError(f"winner should be model_a, model_b or tie, not {winner!r:.60}.")


def _name(fields: dict[str, object], key: str) -> str:
    if key not in fields:
        raise RecordError(
            f"{key} is missing. A battle needs winner and loser, or model_a, model_b and winner."
        )
    value = fields[key]
    text = str(value).strip() if type(value) in (str, int) else ""
    if not text or len(text) > _LONGEST_ID or not text.isprintable():
        raise RecordError(
            f"{key} should be text of up to {_LONGEST_ID} printable characters, not {value!r:.60}."
        )
    return text
