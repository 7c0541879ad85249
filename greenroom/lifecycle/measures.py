"""Profiling and scoring a submission's service, with the result on its record."""

import logging
from collections.abc import Mapping
from functools import partial
from typing import Any

from greenroom.errors import BadInputError
from greenroom.evaluation.endpoint import Endpoint
from greenroom.evaluation.sampling import Respondent
from greenroom.evaluation.score import score_replies
from greenroom.evaluation.sweep import sweep_load
from greenroom.evaluation.traffic import Relay
from greenroom.lifecycle.champion import current_champion
from greenroom.lifecycle.service import service_to_profile
from greenroom.lifecycle.verdict import gates_of
from greenroom.registry.record import Record
from greenroom.registry.registry import Registry
from greenroom.registry.samples import SavedSamples, adopt_samples, forget_abandoned
from greenroom.routing.client import RoutedClient
from greenroom.settings.evaluation import EvaluationPolicy

logger = logging.getLogger(__name__)


def policy_of(record: Record, changes: Mapping[str, Any] | None) -> EvaluationPolicy:
    """The submission's own policy, with changes that hold for one run."""
    policy = record.settings.evaluation.changed(changes or {})
    if policy.gates != record.settings.evaluation.gates:
        raise BadInputError(
            "A submission keeps its gates. To change one, use "
            f"`greenroom resubmit {record.submission_id} --set gates.KEY=VALUE`."
        )
    return policy


def profile_submission(registry: Registry, submission_id: str, policy: EvaluationPolicy) -> Record:
    record = _without_result(registry, submission_id, "profile", "sweep")
    with service_to_profile(record) as url:
        # The stress check has warmed up the submission's own service.
        sweep = sweep_load(Endpoint.of_service(url), policy, is_warm=url == record.service_url)
    return registry.set(submission_id, sweep=sweep)


def score_submission(
    registry: Registry, submission_id: str, policy: EvaluationPolicy, *, fresh: bool = False
) -> Record:
    record = _without_result(registry, submission_id, "score", "score")
    record.url_to_measure()  # Refuses one that has no service.
    forget_abandoned(registry)
    if not fresh and (failed := adopt_samples(registry, record)):
        logger.info("Taking over the samples of %s, which failed with the same model and settings", failed)
    champion = current_champion(registry)
    is_challenger = champion and champion.submission_id != submission_id
    score = score_replies(
        _respondent(registry, record),
        policy,
        gates_of(record),
        champion=_respondent(registry, champion) if champion and is_challenger else None,
        fresh=fresh,
    )
    return registry.set(submission_id, score=score)


def _without_result(registry: Registry, submission_id: str, stage: str, result: str) -> Record:
    """A stage that fails leaves its gates undecided, whatever an earlier run found."""

    def change(record: Record) -> Record:
        error = None if (record.error or "").startswith(f"{stage}: ") else record.error
        return record.changed(**{result: None}, error=error)

    return registry.update(submission_id, change)


def _respondent(registry: Registry, record: Record) -> Respondent:
    name = record.submission_id
    endpoint: Endpoint | Relay | None = None
    if record.service_url:
        endpoint = Endpoint.of_service(record.service_url)
    elif record.blend and record.status == "deployed":
        endpoint = Relay(f"The blend {name}", partial(RoutedClient, registry, name))
    sources = map(registry.get, record.blend.members) if record.blend else [record]
    pickers = tuple(filter(None, (source.loaded_reward_model for source in sources)))
    return Respondent(name, endpoint, partial(SavedSamples, registry, name), pickers)
