"""A submission as a form's fields, and back. The fields follow the models, so a new setting appears by itself."""

import json
import re
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel

from greenroom.errors import BadInputError, GreenroomError
from greenroom.registry.record import Record
from greenroom.submission.formatter import PRESETS, Formatter
from greenroom.submission.gates import Gates
from greenroom.submission.generation import GenerationParams
from greenroom.submission.submission import Submission

CUSTOM = "custom"
FORMATTERS = (*PRESETS, CUSTOM)

_SECTIONS: dict[str, type[BaseModel]] = {
    "generation_params": GenerationParams,
    "formatter": Formatter,
    "gates": Gates,
}
# Preflight speaks in sentences. The first of these that one contains tells its field.
_CLUES = (
    ("The judge", ""),
    ("reward model", "reward_model"),
    ("max_input_tokens", "generation_params.max_input_tokens"),
    ("stop word", "generation_params.stopping_words"),
    ("revision", "revision"),
    ("subfolder", "subfolder"),
    ("profile", "profile"),
    ("template", "formatter"),
)


@dataclass(frozen=True)
class FormField:
    name: str
    label: str
    hint: str
    default: str


def fields_of(section: str) -> list[FormField]:
    return [
        FormField(f"{section}.{name}", name, field.description or "", _as_text(field.default))
        for name, field in _SECTIONS[section].model_fields.items()
    ]


def filled_from(record: Record) -> dict[str, str]:
    """The same commit and settings, as `greenroom resubmit` takes them."""
    earlier = record.submission.model_dump(mode="json", exclude_defaults=True)
    sections = {section: earlier.pop(section, None) or {} for section in _SECTIONS}
    if formatter := record.submission.formatter:
        sections["formatter"] = formatter.model_dump()
        earlier["formatter"] = next((p for p in PRESETS if Formatter.model_validate(p) == formatter), CUSTOM)
    if record.findings and record.findings.commit:
        earlier["revision"] = record.findings.commit
    nested = {f"{section}.{key}": value for section, keys in sections.items() for key, value in keys.items()}
    return {name: _as_text(value) for name, value in (earlier | nested).items()}


def submission_in(values: dict[str, str]) -> Submission:
    typed: dict[str, Any] = {name: values[name].strip() for name in Submission.model_fields if name in values}
    for section in ("generation_params", "gates"):
        typed[section] = {
            field.label: _from_text(field.name, text)
            for field in fields_of(section)
            if (text := values.get(field.name, "").strip())
        }
    if typed.get("formatter") == CUSTOM:
        # In a template, white space counts.
        typed["formatter"] = {f.label: values[f.name] for f in fields_of("formatter") if f.name in values}
    return Submission.from_typed(typed)


def problems_in(error: GreenroomError) -> dict[str, list[str]]:
    """By the name of the field that each belongs beside. Those under "" belong to the whole form."""
    heading, *listed = str(error).split("\n- ")
    problems = listed or [heading.removeprefix("The submission: ")]
    return by_field(problems) if isinstance(error, BadInputError) else {"": problems}


def by_field(messages: list[str]) -> dict[str, list[str]]:
    names = {*Submission.model_fields, *(field.name for section in _SECTIONS for field in fields_of(section))}
    found: dict[str, list[str]] = {}
    for message in messages:
        place, _, text = message.partition(": ")
        if (name := re.sub(r"\.\d+$", "", place)) not in names:
            name, text = next((field for clue, field in _CLUES if clue in message), "model_repo"), message
        found.setdefault(name, []).append(text)
    return found


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)


def _from_text(name: str, text: str) -> object:
    try:
        return json.loads(text) if text.startswith("[") else text
    except (ValueError, RecursionError):
        raise BadInputError(
            f'{name}: should be a list with its texts in double quotes, as ["\\n", "User:"].'
        ) from None
