"""The one file that a job reads. A job's result is the manifest of its weights in the store."""

from typing import Literal
from uuid import UUID

from greenroom.packaging.recipe import Recipe
from greenroom.schema import Value
from greenroom.settings import Settings


class JobSpec(Value):
    format_version: Literal[1] = 1
    # The submission's id. Everything that the job creates carries it.
    owner: str
    recipe: Recipe
    settings: Settings
    refresh: bool
    # The Prefect run, already created and linked to its parent, that the job carries out.
    flow_run_id: UUID
