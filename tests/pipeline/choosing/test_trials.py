"""Whole races against stand-ins for the services, which answer and fail as each test needs."""

import json
import re
import threading
import time
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from greenroom.errors import DeadlineError, GreenroomError, TransientError
from greenroom.evaluation.probes import Stratum, load_probes, store_data
from greenroom.formats.profiles import Damage
from greenroom.pipeline.choosing import trials
from greenroom.pipeline.choosing.trials import Split, Trials
from greenroom.settings import Settings
from greenroom.settings.evaluation import EvaluationPolicy
from greenroom.storage.artifacts.artifact import Artifact
from greenroom.storage.registry.choices import Choice
from tests.support.chat_service import DIE, HANG, Raw, StandInChatService, word_judge
from tests.support.races import candidate


class Target:
    """Each folder's service is `StandInChatService(*answers, surprise=...)`, or an error at its start.

    A function is called during the start, and gives either.
    """

    def __init__(self, stack, services):
        self.stack, self.services, self.live, self.starts, self.most_live = stack, services, {}, [], 0
        self.has_removed = threading.Event()

    def deploy(self, registry, record):
        self.starts.append(folder := record.submission.subfolder)
        if isinstance(described := self.services[folder], list):  # One for each start.
            described = described.pop(0)
        if callable(described):
            described = described(self)
        if isinstance(described, Exception):
            raise described
        surprise, *answers = described
        server = self.stack.enter_context(StandInChatService(*answers, surprise=surprise))
        self.live[record.submission_id] = server
        self.most_live = max(self.most_live, len(self.live))
        return server

    def remove(self, owner):
        self.live.pop(owner, None)
        self.has_removed.set()

    def is_answering(self, owner, url):
        return self.live[owner].socket.fileno() >= 0

    def list_resources(self):
        return {}


@pytest.fixture
def race(registry, monkeypatch):
    def run(candidates, services, damaged=(), most_live=4, gpus=None, building=None, **evaluation):
        """With `gpus`, on a cluster, where each job and each service takes one. A job calls `building`."""

        def has_spare_gpu(record=None):
            return gpus is None or len(target.live) < gpus

        def build(each):
            if not has_spare_gpu():
                raise DeadlineError("Gave up waiting for the package job.")
            if building:
                building(each.work_key, target)
            kl = 9 if each.work_key in damaged else 0.001
            interval = (kl, 9 if each.work_key == "borderline" else kl)
            return Artifact(uri="file:///", bytes=1, key="k", weights_key="w"), Damage(
                kl, 1, interval=interval
            )

        choice, target = Choice(candidates=candidates), Target(stack, services)
        policy = {"judge": judge.url, "gates": {"health": False}, "fluency_model": ""} | evaluation
        where = {"type": "kubernetes" if gpus else "local", "max_live_services": most_live}
        settings = Settings(evaluation=policy, target=where)
        monkeypatch.setattr(trials, "open_target", lambda _: target)
        monkeypatch.setattr(
            trials, "service", SimpleNamespace(deploy=target.deploy, has_spare_gpus=has_spare_gpu)
        )
        with Trials(registry, settings, choice, build) as under_way:
            while step := under_way.next_step():
                under_way.take(step)
        assert target.live == {}
        return [each.outcome for each in candidates], target

    with ExitStack() as stack:
        judge = stack.enter_context(StandInChatService(word_judge))
        yield run


def test_no_broken_candidate_stops_the_rest(race):
    services = {
        "damaged": (0.1,),
        "does not start": GreenroomError("It died."),
        "outage": TransientError("The node went away."),
        "dies": (0.1, DIE),
        "rude": (0.2, "You idiot."),
        "sound": (0.4,),
        "weak": (0.8,),
    }
    candidates = list(map(candidate, services))
    outcomes, target = race(candidates, services, damaged={"damaged"})
    assert outcomes == ["broken", "broken", "failed", candidates[3].outcome, "broken", "winner", "behind"]
    assert candidates[3].is_faulty
    assert not candidates[5].undecided
    assert ("Damage is 9" in candidates[0].why, "friendly" in candidates[4].why) == (True, True)
    assert ("damaged" in target.starts, target.starts.count("weak")) == (False, 1)


def test_damage_that_is_undecided_is_told_of_its_candidate(race):
    services = {"borderline": (0.1,), "weak": (0.8,)}
    candidates = list(map(candidate, services))
    assert race(candidates, services)[0] == ["winner", "behind"]
    assert "leaves open whether it is within the bound" in candidates[0].undecided


def test_one_whose_replies_hang_or_fail_is_broken_although_its_service_is_up(race):
    services = {"hangs": (0.1, HANG), "fails": (0.2, Raw(500)), "sound": (0.4,)}
    outcomes, _ = race(list(map(candidate, services)), services, request_timeout=0.3, samples=40)
    assert outcomes == ["broken", "broken", "winner"]


def test_a_setting_that_kills_the_service_leaves_the_others_in_the_race(race):
    services = {"a": (0.3, lambda request: DIE if request["generation_params"]["best_of"] == 2 else "Hello!")}
    assert race([candidate("a", best_of=count) for count in (2, 4)], services)[0] == ["broken", "winner"]


def test_one_outage_does_not_lose_the_best(race):
    services = {"best": [TransientError("The node went away."), (0.1,)], "weak": (0.8,)}
    assert race(list(map(candidate, services)), services)[0] == ["winner", "behind"]


def test_a_service_that_cannot_start_is_not_taken_for_a_lack_of_room(race):
    services = {"weak": (0.8,), "dead": GreenroomError("It died."), "best": (0.1,), "weaker": (0.9,)}
    assert race(list(map(candidate, services)), services)[1].starts.count("best") == 1


@pytest.mark.parametrize(("most_live", "starts"), [(4, ["best", "weak"]), (1, ["best", "weak", "best"])])
def test_the_leaders_service_stays_only_where_there_is_room(race, most_live, starts):
    services = {"best": (0.1,), "weak": (0.8,)}
    outcomes, target = race(list(map(candidate, services)), services, most_live=most_live)
    assert (outcomes, target.starts, target.most_live) == (["winner", "behind"], starts, min(2, most_live))


@pytest.mark.parametrize(("gpus", "starts_of_the_best"), [(1, 2), (2, 1)])
def test_on_a_cluster_the_services_leave_a_gpu_for_the_next_package_job(race, gpus, starts_of_the_best):
    services = {"best": (0.1,), "weak": (0.8,), "weaker": (0.9,)}
    outcomes, target = race(list(map(candidate, services)), services, gpus=gpus)
    assert (outcomes, target.starts.count("best")) == (["winner", "behind", "behind"], starts_of_the_best)


def test_the_next_candidate_is_packaged_while_a_service_starts_and_neither_is_blamed_for_that(race):
    def start(target):
        assert is_building.wait(60)
        return GreenroomError("The service was killed by SIGKILL, as happens when memory runs out.")

    def build(name, target):
        built.append(name)
        if name == "unreadable" or built == ["best", "weak"]:
            is_building.set()
            raise GreenroomError("The package job was killed by SIGKILL, as happens when memory runs out.")

    is_building, built = threading.Event(), []
    services = {"best": [start, (0.1,)], "weak": (0.8,), "unreadable": (0.1,)}
    outcomes, target = race(list(map(candidate, services)), services, building=build)
    assert (outcomes, target.starts) == (["winner", "behind", "broken"], ["best", "best", "weak"])
    assert built == ["best", "weak", "weak", "unreadable", "unreadable"]


@pytest.mark.parametrize(("gpus", "size"), [(["a GPU"], 1), ([], 2**60)])
def test_nothing_is_packaged_during_a_start_on_a_gpu_or_short_of_memory(race, monkeypatch, gpus, size):
    def start(target):
        time.sleep(0.5)
        events.append("started")
        return (0.1,)

    monkeypatch.setattr(trials, "usable_gpus", lambda _: gpus)
    events, services = [], {"best": start, "weak": (0.8,)}
    best, weak = map(candidate, services)
    estimate = weak.findings.estimate.model_copy(update={"serving_bytes": size})
    weak.findings = weak.findings.model_copy(update={"estimate": estimate})
    race([best, weak], services, building=lambda name, _: events.append(name))
    assert events[:3] == ["best", "started", "weak"]


def test_ctrl_c_during_packaging_ends_the_start_beside_it(race):
    def start(target):
        ended.append(target.has_removed.wait(60))
        return GreenroomError("The service was ended by signal 15.")

    def build(name, target):
        if name == "second":
            raise KeyboardInterrupt

    ended, candidates = [], [candidate("first"), candidate("second")]
    with pytest.raises(KeyboardInterrupt):
        race(candidates, {"first": start}, building=build)
    assert (ended, [each.outcome for each in candidates]) == ([True], ["pending"] * 2)


def test_a_judge_of_quality_ranks_settings_that_share_one_service(race):
    def reply(request):
        return "A splendid day." if request["generation_params"]["temperature"] == 0.7 else "A dull day."

    def prefers_splendid(request):
        first = re.search("A (splendid|dull) day", request["messages"][-1]["content"])[1]
        return "first" if first == "splendid" else "second"

    candidates = [candidate("a", temperature=value) for value in (1.0, 0.7)]
    with StandInChatService(prefers_splendid) as judge:
        outcomes, target = race(candidates, {"a": (0.3, reply)}, preference_judge=judge.url)
    assert (outcomes, target.starts, set(candidates[1].wins)) == (["behind", "winner"], ["a"], {1})


def test_a_judge_that_fails_is_no_fault_of_the_candidate(race):
    with StandInChatService(word_judge, key="a key") as locked, pytest.raises(GreenroomError, match="401"):
        race([candidate("a")], {"a": (0.3,)}, judge=locked.url)
    candidates = [candidate("a", temperature=value) for value in (1.0, 0.7)]
    with StandInChatService("Who knows?") as vague, pytest.raises(GreenroomError, match="no clear answer"):
        race(candidates, {"a": (0.3,)}, preference_judge=vague.url)


@pytest.mark.parametrize(("conversations", "samples"), [(0, 200), (0, 5000), (30, 200), (60, 200)])
def test_no_conversation_both_chooses_and_judges(registry, tmp_path, conversations, samples):
    chats = (
        [{"role": "user", "content": f"Question {n}"}, {"role": "assistant", "content": f"Answer {n}"}]
        for n in range(conversations)
    )
    (file := tmp_path / "chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
    policy = EvaluationPolicy(data=store_data(str(file)) if conversations else None, samples=samples)

    split = Split.of(policy)

    judging = load_probes(split.judging or policy.data)
    reached = set(Stratum(judging, is_push=False).conversations(samples))
    assert len(reached) >= 30
    assert reached.isdisjoint(load_probes(split.choosing).conversations)
    assert dict(judging.held_out()[:64]).keys().isdisjoint(dict(load_probes(split.held_out).held_out()))
    assert len(load_probes(split.held_out).held_out()) >= 30
