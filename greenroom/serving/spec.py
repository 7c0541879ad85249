"""The one file that a service reads, and what can be known of its model's folder without loading anything."""

import json
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit
from urllib.request import url2pathname

from pydantic import Field

from greenroom.checkpoints.config import context_length
from greenroom.checkpoints.headers import weight_files
from greenroom.errors import BadInputError
from greenroom.formats.schema import FrozenModel
from greenroom.models.intake.files import VOCABULARIES
from greenroom.settings.target import DEFAULT_IDLE_SECONDS
from greenroom.submission.formatter import Formatter
from greenroom.submission.generation import Generation

DEFAULT_REWARD_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
# How a service ends when an outage kept it from starting: EX_TEMPFAIL.
OUTAGE_EXIT_STATUS = 75


class ServiceSpec(FrozenModel):
    format_version: Literal[1] = 1
    model_name: str
    # Other names that the routes accept for the model, such as the service's own.
    aliases: tuple[str, ...] = ()
    # A folder that transformers loads.
    model_path: str
    # A server that speaks OpenAI completions, and has the same model. None: the embedded engine.
    engine_url: str | None = None
    generation: Generation
    # None: the model's own chat template, or the plain preset if it has none.
    formatter: Formatter | None = None
    # A Hub id, a folder, or the URL of a /classify route.
    reward_model: str = DEFAULT_REWARD_MODEL
    # Its commit on the Hub. None: what the Hub cache has, or else the head of main.
    reward_revision: str | None = None
    device: str = "auto"
    # Leave out the kernels that round their input.
    exact: bool = False
    # After this long without a request, the embedded engine and the reward model are unloaded. None: never.
    idle_seconds: float | None = Field(DEFAULT_IDLE_SECONDS, gt=0)
    # Requests held at once, running or waiting. One more is answered 429.
    max_requests: int = Field(64, ge=1)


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


def read_context(folder: Path) -> int | None:
    try:
        return context_length(json.loads((folder / "config.json").read_bytes()))
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise BadInputError(f"Cannot read {folder / 'config.json'} ({error}). Restore the file.") from None
