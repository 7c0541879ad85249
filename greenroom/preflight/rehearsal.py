"""Asking the target now whether it would run the job and the service, before any weight moves."""

from collections.abc import Mapping
from typing import Any
from uuid import UUID

from greenroom.packaging.recipe import Recipe
from greenroom.packaging.spec import JobSpec
from greenroom.preflight.findings import Findings
from greenroom.serving.spec import ServiceSpec
from greenroom.settings import Settings
from greenroom.store.artifact import artifact_prefix
from greenroom.store.factory import open_store
from greenroom.submission.names import submission_id
from greenroom.targets.factory import open_target
from greenroom.targets.footprint import Footprint


def rehearse(
    repo_id: str, config: Mapping[str, Any], recipe: Recipe, findings: Findings, settings: Settings
) -> None:
    owner = submission_id(repo_id, version=0)
    job = JobSpec(owner=owner, recipe=recipe, settings=settings, refresh=False, flow_run_id=UUID(int=0))
    service = ServiceSpec(
        model_name=owner,
        model_path=open_store(settings).uri(artifact_prefix("rehearsal")),
        generation=findings.generation,
        formatter=findings.formatter,
        reward_model=findings.reward_model,
    )
    footprint = Footprint.of(config, recipe.estimated_bytes, findings.generation, recipe.profile)
    open_target(settings).rehearse(job, service, footprint)
