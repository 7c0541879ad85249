"""The one file that a service reads."""

from typing import Literal

from pydantic import Field

from greenroom.schema import Value
from greenroom.settings.target import DEFAULT_IDLE_SECONDS
from greenroom.submission.formatter import Formatter
from greenroom.submission.generation import Generation

DEFAULT_REWARD_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
# How a service ends when an outage kept it from starting: EX_TEMPFAIL.
OUTAGE_EXIT_STATUS = 75


class ServiceSpec(Value):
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
