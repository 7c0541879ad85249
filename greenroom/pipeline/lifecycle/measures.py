"""Measuring a submission's service, with the results on its record."""

import json
import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from greenroom.errors import BadInputError, DeadlineError, GreenroomError
from greenroom.evaluation.backoff import BusyError
from greenroom.evaluation.endpoint import Endpoint, NoReplyError, RequestResult, service_answer
from greenroom.evaluation.gates import champion_margin
from greenroom.evaluation.judging.judges import Judges
from greenroom.evaluation.measures.base import ServiceMeasure
from greenroom.evaluation.probes import store_data
from greenroom.evaluation.subject import SampledModel, Subject
from greenroom.evaluation.traffic import ClientEndpoint
from greenroom.evaluation.verdict import added, run_measures
from greenroom.formats.conversations.conversation import Conversation
from greenroom.pipeline.lifecycle import runs
from greenroom.pipeline.lifecycle.champion import current_champion
from greenroom.pipeline.lifecycle.service import service_to_profile
from greenroom.pipeline.lifecycle.verdict import gates_of, needs_scoring
from greenroom.routing.route import RouteError
from greenroom.routing.router import Router
from greenroom.settings.evaluation import EvaluationPolicy
from greenroom.storage.records.record import Record, RunKind
from greenroom.storage.records.results import Failure, Results
from greenroom.storage.registry.files import forget_unused, store_checks
from greenroom.storage.registry.registry import Registry
from greenroom.storage.registry.samples import SavedSamples, adopt_samples, forget_abandoned
from greenroom.submission.checks import ChecksSetting
from greenroom.submission.submission import Submission
from greenroom.system.users import AUTOMATIC
from greenroom.system.waiting import polling

logger = logging.getLogger(__name__)

WithFiles = TypeVar("WithFiles", Submission, EvaluationPolicy)


def policy_of(record: Record, changes: Mapping[str, Any] | None) -> EvaluationPolicy:
    """The submission's own policy, with changes that hold for one run."""
    policy = record.policy.changed(changes or {})
    if policy.gates != record.settings.evaluation.gates:
        raise BadInputError(
            "A submission keeps its gates. To change one, use "
            f"`greenroom resubmit {record.submission_id} --set gates.KEY=VALUE`."
        )
    return policy


def standing_checks(record: Record) -> tuple[ChecksSetting, ...]:
    return record.settings.evaluation.checks, record.submission.checks


def with_stored_files(settings: WithFiles) -> WithFiles:
    """Its checks and its data as they are now, for every machine and every later run."""
    return settings.model_copy(
        update={"checks": store_checks(settings.checks), "data": store_data(settings.data)}
    )


def store_files_of(registry: Registry, submission_id: str) -> Record:
    """For what still names a path: the platform's data, or a parameter that was typed into Prefect."""
    record = registry.get(submission_id)
    settings = record.settings.model_copy(
        update={"evaluation": with_stored_files(record.settings.evaluation)}
    )
    return registry.set(submission_id, submission=with_stored_files(record.submission), settings=settings)


@contextmanager
def preloading_judges(registry: Registry, record: Record) -> Iterator[None]:
    """They download and load during the block, which then waits for them: they would spoil the timings after it."""
    policy, deadline = record.policy, record.policy.start_deadline("score")
    with Judges(policy, deadline) as judges:
        wait = judges.preload(
            for_health=gates_of(record).health is not False,
            for_preference=bool(policy.preference_judge and current_champion(registry)),
        )
        yield
        deadline.extend(policy.score_deadline - deadline.seconds_left)  # The block has its own.
        if needs_scoring(registry.get(record.submission_id)):
            wait()


def stress_submission(registry: Registry, submission_id: str) -> Record:
    """After this it is deployed."""
    record = registry.get(submission_id)
    url, policy = record.url_to_measure(), record.policy
    if failed := adopt_samples(registry, record):
        logger.info("Taking over the samples of %s, which failed with the same model and settings", failed)
    subject = Subject("stress", _sampled_model(registry, record), policy, gates_of(record))
    found = run_measures(subject)
    stress = found.stress
    assert stress
    why = f"{stress.requests - stress.failed} of {stress.requests} stress requests were answered"
    return registry.update(
        submission_id,
        lambda latest: latest.changed(**added(latest, found, subject)).moved_to(
            "deployed", by=AUTOMATIC, why=why, service_url=url
        ),
    )


def score_submission(
    registry: Registry,
    submission_id: str,
    policy: EvaluationPolicy,
    *,
    fresh: bool = False,
    stop_at_reject: bool = False,
    measures: Sequence[ServiceMeasure[Any]] | None = None,
    needs_champion: bool = False,
) -> Record:
    """With `needs_champion`, a champion that cannot be asked is an error, and the record stays as it is."""
    record = registry.get(submission_id)
    record.url_to_measure()  # Refuses one that has no service.
    forget_abandoned(registry)
    forget_unused(registry)
    champion, gates = current_champion(registry), gates_of(record)
    is_challenger = champion and champion.submission_id != submission_id
    # A smaller budget for one run does not widen the margin.
    margin = champion_margin(gates, max(policy.samples, record.settings.evaluation.samples))
    subject = Subject(
        "score",
        _sampled_model(registry, record),
        with_stored_files(policy),
        gates,
        champion=_sampled_model(registry, champion) if champion and is_challenger else None,
        champion_margin=margin,
        fresh=fresh,
        stop_at_reject=stop_at_reject,
        standing_checks=standing_checks(record),
    )
    found = run_measures(subject, measures)
    if needs_champion and found.loss and found.loss.error:
        raise GreenroomError(
            f"{submission_id} cannot be compared with the champion. {found.loss.error} "
            f"Fix that, as with `greenroom activate {found.loss.champion}`, or promote with --force."
        )
    return _keep(registry, subject, found)


def profile_submission(registry: Registry, submission_id: str, policy: EvaluationPolicy) -> Record:
    record = registry.get(submission_id)
    with service_to_profile(record) as url:
        sampled_model = replace(_sampled_model(registry, record), endpoint=Endpoint.of_service(url))
        # The stress check has warmed up the submission's own service.
        is_warm = url == record.service_url
        subject = Subject("profile", sampled_model, policy, gates_of(record), is_warm=is_warm)
        found = run_measures(subject)
    return _keep(registry, subject, found)


def await_score(registry: Registry, record: Record) -> Record:
    """Before the sweep, which a score that rejects makes needless, and one under way would spoil."""
    return _await(registry, record.submission_id, "score", record.settings.evaluation.score_deadline)


def await_sweep(registry: Registry, record: Record) -> None:
    """Before scoring, but only for one that has begun: any other is waiting for us."""
    if (stage := record.stage("profile")) and not stage.has_ended:
        _await(registry, record.submission_id, "profile", record.settings.evaluation.profile_deadline)


def _await(registry: Registry, submission_id: str, kind: RunKind, seconds: float) -> Record:
    with suppress(DeadlineError):
        for _ in polling(seconds, f"the {kind} run", every=0.5):
            run = registry.get(submission_id).runs.get(kind)
            if run is None or runs.is_dead(run):
                break
    return registry.get(submission_id)


def _keep(registry: Registry, subject: Subject, found: Results) -> Record:
    """All at once, and only now: a run that does not finish leaves the earlier results as they were."""
    return registry.update(subject.model.name, lambda record: record.changed(**added(record, found, subject)))


def _sampled_model(registry: Registry, record: Record) -> SampledModel:
    name = record.submission_id
    endpoint: Endpoint | ClientEndpoint | None = None
    if record.service_url:
        endpoint = Endpoint.of_service(record.service_url)
    elif record.blend and record.status == "deployed":
        endpoint = ClientEndpoint(f"The blend {name}", partial(RoutedClient, registry, name))
    members = [registry.get(member) for member in record.blend.members] if record.blend else []
    pickers = tuple(filter(None, (source.loaded_reward_model for source in members or [record])))
    services = tuple(Endpoint.of_service(member.service_url) for member in members if member.service_url)
    return SampledModel(name, endpoint, partial(SavedSamples, registry, name), pickers, services)


class RoutedClient:
    """Needs a running loop."""

    def __init__(self, registry: Registry, submission_id: str) -> None:
        self._router = Router(registry)
        self._submission_id = submission_id

    async def ask(self, index: int, conversation: Conversation) -> RequestResult:
        sent, busy = time.perf_counter(), None
        failure: Failure
        try:
            body = json.dumps(await self._router.chat(self._submission_id, conversation)).encode()
            return RequestResult(index, sent, time.perf_counter(), service_answer(body, None))
        except RouteError as cause:
            failure, error = "unreachable" if cause.is_outage else "bad answer", str(cause)
            if cause.status == 429:
                busy = BusyError(error, float(cause.retry_after or 1))
        except NoReplyError as cause:
            failure, error = cause.failure, str(cause)
        return RequestResult(index, sent, time.perf_counter(), None, failure, error, busy)

    async def aclose(self) -> None:
        await self._router.__aexit__()
