"""A platform file: a section for each block, all optional, and no secret."""

import os
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from greenroom.errors import BadInputError
from greenroom.formats.schema import folded_key, parse
from greenroom.formats.yaml import read_mapping
from greenroom.settings import Settings
from greenroom.settings.store import expanded
from greenroom.submission.names import anchored

_SECRET_BLOCK = re.compile(r"\{\{\s*prefect\.blocks\.secret\.([a-z0-9-]+)\s*\}\}")


@dataclass(frozen=True)
class PlatformFile:
    settings: Settings
    sections: tuple[str, ...]
    # The name of the Prefect secret block that has the Hub token.
    token_secret: str | None
    # The keys that the file names, by section, as it nests them. One that it leaves empty is among them.
    named: dict[str, Any]

    def section_over(self, name: str, saved: dict[str, Any]) -> dict[str, Any]:
        """The values of a section's block. Every key of `evaluation` bears on a gate, so none goes by omission."""
        values: dict[str, Any] = getattr(self.settings, name).model_dump(mode="json")
        if name == "arena":  # This one keeps a barely rated challenger from being promoted.
            return _over(values, {"min_battles": saved["min_battles"]}, self.named[name])
        return _over(values, saved, self.named[name]) if name == "evaluation" else values


def read_platform_file(path: Path) -> PlatformFile:
    file = read_mapping(path)
    sections = {name: _folded(section) for name, section in file.values.items()}
    if not sections:
        raise BadInputError(
            f"{path} is empty. Give it any of the sections: {', '.join(Settings.model_fields)}."
        )
    token = sections["hub"].pop("token", None) if isinstance(sections.get("hub"), dict) else None
    reference = _SECRET_BLOCK.fullmatch(str(token))
    if token and not reference:
        raise BadInputError(
            f"{path}: hub.token must not hold the token itself. Set HF_TOKEN, or name a Prefect secret block: "
            '"{{ prefect.blocks.secret.NAME }}".'
        )
    # Runs start in other directories, so paths are fixed now.
    for section, key in (("store", "path"), ("target", "shared_memory"), ("evaluation", "data")):
        if isinstance(values := sections.get(section), dict) and isinstance(values.get(key), str):
            typed = values.pop(key).strip()
            values |= {key: os.path.normpath(path.absolute().parent / expanded(typed))} if typed else {}
    for key in ("judge", "preference_judge"):
        if isinstance(values := sections.get("evaluation"), dict) and isinstance(values.get(key), str):
            values[key] = anchored(values[key], path.parent)
    with file.naming_lines():
        settings = parse(Settings, sections, str(path))
    if settings.store.path:
        _check_writable(Path(settings.store.path), f"{path}: store.path")
    return PlatformFile(settings, tuple(sections), reference[1] if reference else None, _keys(file.values))


def _check_writable(folder: Path, setting: str) -> None:
    try:
        nearest = next(place for place in (folder, *folder.parents) if place.exists())
        tempfile.TemporaryDirectory(dir=nearest).cleanup()
    except (OSError, ValueError):
        raise BadInputError(
            f"{setting}: cannot write to {folder}. Name a folder that you can write to."
        ) from None


def _keys(values: object) -> dict[str, Any]:
    items = values.items() if isinstance(values, dict) else ()
    return {folded_key(key): _keys(value) for key, value in items}


def _over(values: dict[str, Any], saved: dict[str, Any], named: dict[str, Any]) -> dict[str, Any]:
    # What describes a replaced value goes with it, as `judge_model` does with `judge`.
    replaced = tuple(f"{key}_" for key in named if values.get(key) != saved.get(key))
    merged = dict(values)
    for key in values.keys() & saved.keys():
        if isinstance(values[key], dict) and isinstance(saved[key], dict):
            merged[key] = _over(values[key], saved[key], named.get(key, {}))
        elif key not in named and not key.startswith(replaced):
            merged[key] = saved[key]
    return merged


def _folded(section: Any) -> Any:
    if not isinstance(section, dict | None):
        return section
    return {folded_key(key): value for key, value in (section or {}).items() if value is not None}
