"""`--set key.path=value`, applied over a submission's other settings."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from greenroom.errors import BadInputError
from greenroom.schema import Place, folded_key, parse
from greenroom.submission.formatter import Formatter
from greenroom.yamlfiles import load_yaml


def apply_overrides(typed: Mapping[str, Any], assignments: Iterable[str]) -> dict[str, Any]:
    values = dict(typed)
    for assignment in assignments:
        path, equals, text = assignment.partition("=")
        if not equals or not path.strip():
            raise BadInputError(
                f"--set {assignment!r} should read KEY=VALUE, as generation_params.best_of=4."
            )
        keys = assigned_place(assignment)
        if keys[0] == "formatter" and len(keys) > 1 and isinstance(values.get("formatter"), str):
            values["formatter"] = parse(Formatter, values["formatter"], "The formatter").model_dump()
        values = _assigned(values, keys, _value(text, keys[-1]))
    return values


def assigned_place(assignment: str) -> Place:
    return tuple(folded_key(key) for key in assignment.partition("=")[0].split("."))


def _value(text: str, key: str) -> Any:
    """Text as it is, but for lists, mappings, quoted text and `null`. Validation reads the numbers."""
    openers = "\"'" if key.endswith(("_template", "_name")) else "\"'[{"
    return load_yaml(text, f"--set {key}") if text == "null" or text.startswith(tuple(openers)) else text


def _assigned(section: object, keys: Sequence[str], value: Any) -> dict[str, Any]:
    values = {folded_key(key): old for key, old in section.items()} if isinstance(section, dict) else {}
    first, *rest = keys
    return values | {first: _assigned(values.get(first), rest, value) if rest else value}
