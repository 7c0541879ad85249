"""What can be known of a model folder without loading anything."""

import json
from pathlib import Path
from urllib.parse import urlsplit
from urllib.request import url2pathname

from greenroom.errors import BadInputError
from greenroom.intake.files import VOCABULARIES
from greenroom.model_config import context_length
from greenroom.quantization.weight_files import weight_files


def find_folder(location: str, *, with_weights: bool = True) -> Path:
    """The model folder at a path or a file:// URI."""
    if location.startswith("file://"):
        location = url2pathname(urlsplit(location).path)
    folder = Path(location).expanduser()
    if not folder.is_dir():
        raise BadInputError(f"There is no folder {location}. Give a model's folder, or its file:// URI.")
    if not (folder / "config.json").is_file():
        raise BadInputError(f"{folder} has no config.json. Give the folder that holds the model's files.")
    if with_weights:
        weight_files(folder)  # Refuses a folder that has none.
    if not any((folder / name).is_file() for name in VOCABULARIES):
        raise BadInputError(f"{folder} has no tokenizer. Copy the model's tokenizer.json into it.")
    return folder.resolve()


def weight_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in weight_files(folder))


def read_context(folder: Path) -> int | None:
    try:
        return context_length(json.loads((folder / "config.json").read_bytes()))
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise BadInputError(f"Cannot read {folder / 'config.json'} ({error}). Restore the file.") from None
