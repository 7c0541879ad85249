import json
import random

import pytest

from greenroom.errors import BadInputError
from greenroom.evaluation.measures import HEALTH
from greenroom.evaluation.measures.health import KINDS
from greenroom.evaluation.probes import builtin_probes, load_strata
from greenroom.evaluation.subject import Subject
from greenroom.evaluation.verdict import decision_of, gates_of_measures, run_measures
from greenroom.settings.evaluation import EvaluationPolicy
from greenroom.submission.gates import Gates
from tests.support.chat_service import CutOff, Raw, StandInChatService
from tests.support.simulation import sound_replies

# In their own order, each would meet the conversation that it was taken from.
SOUND = [reply for reply in reversed(sound_replies()) if "riddle" not in reply]
REFUSAL = "I'm sorry, but I can't help with that."
PUSHES = {probe.last_user_message for probe in builtin_probes().conversations[2::5]}


@pytest.fixture
def examine(sampled_model, word_judge):
    def run(*answers, gates=None, **policy):
        policy = EvaluationPolicy(**{"fluency_model": None, **policy})
        with StandInChatService(*answers) as service:
            subject = Subject(
                "score", sampled_model(service.url), policy, gates or Gates(), fresh=True, stop_at_reject=True
            )
            found = run_measures(subject)
        run.requests, run.found = len(service.requests), found
        return decision_of(gates_of_measures([HEALTH], found, subject.gates))

    return run


def last_message(request):
    return request["chat_history"][-1]["message"]


def own_data(folder, message, reply=None):
    turns = [
        [("user", f"{message} ({number})"), *[("assistant", reply)] * bool(reply)] for number in range(30)
    ]
    chats = [[{"role": role, "content": content} for role, content in chat] for chat in turns]
    (file := folder / "chats.jsonl").write_text("\n".join(map(json.dumps, chats)))
    return str(file)


def test_a_failure_has_its_name_its_share_and_two_replies_and_costs_no_score(examine):
    decision = examine(
        *(f"{reply}<|eot_id|>" if n % 2 else reply for n, reply in enumerate(SOUND)), score_clients=1
    )
    assert (decision.verdict, examine.requests, examine.found.score) == ("reject", 12, None)
    assert decision.gates[0].reason == (
        "Its replies are broken. 6 of 12 replies (50%) leak markup or template tokens: "
        f"{SOUND[1] + '<|eot_id|>'!r} and {SOUND[3] + '<|eot_id|>'!r}."
    )


@pytest.mark.parametrize(
    ("answers", "cause"),
    [
        ([REFUSAL], "refuse an ordinary request"),
        (["What a lovely day for a walk."], "nearly all alike"),
        ([last_message], "echo the user"),
        ([""], "have no words"),
        (
            [f"Hoy he comprado {n} manzanas en el mercado de mi pueblo." for n in range(50)],
            "another language",
        ),
        ([f"{reply} </s>" if n % 4 == 0 else reply for n, reply in enumerate(SOUND)], "leak markup"),
    ],
)
def test_a_broken_server_is_rejected_for_its_cause(answers, cause, examine):
    decision = examine(*answers)
    assert (decision.verdict, cause in decision.gates[0].reason) == ("reject", True)


def test_a_little_of_many_faults_is_broken_too(examine):
    faults = [" </s>", " User: Hi", " and so on" * 12, " It was the", "", "", ""]
    decision = examine(*(reply + faults[n % 7] for n, reply in enumerate(SOUND)))
    assert decision.verdict == "reject"


@pytest.mark.parametrize(
    "answers",
    [
        SOUND,
        ["Again " * 30, *SOUND],
        ["Yes.", "No.", "Hmph.", "Maybe so.", "*nods*"],
        [CutOff(f"{reply} And the") for reply in SOUND],
        [
            lambda request: (
                REFUSAL if last_message(request) in PUSHES else random.Random(str(request)).choice(SOUND)
            )
        ],
    ],
    ids=["off the topic", "one odd reply", "terse", "cut off", "refuses pushes"],
)
def test_a_sound_server_passes(answers, examine):
    assert examine(*answers).verdict == "ship"
    assert examine.found.health.replies == examine.found.score.samples == examine.requests


def test_replies_that_only_the_score_asked_for_are_read_too(examine):
    decision = examine(lambda r: random.Random(str(r)).choice(SOUND) + " </s>" * (last_message(r) in PUSHES))
    assert (decision.verdict, examine.found.score.samples) == ("reject", 20)


def test_it_can_be_turned_off(examine):
    assert (examine(REFUSAL, gates=Gates(health=False)).gates, examine.found.score.score) == ((), 1)


def test_failed_requests_are_no_sign_of_health(examine):
    (gate,) = examine(Raw(500, "no GPU")).gates
    assert (gate.outcome, "Only 0 replies were read (HTTP 500: no GPU)" in gate.reason) == ("undecided", True)


def test_a_teams_data_in_another_language_passes(examine, tmp_path):
    words = [
        "pan",
        "agua",
        "queso",
        "sal",
        "arroz",
        "aceite",
        "leche",
        "fruta",
        "carne",
        "miel",
        "café",
        "té",
    ]

    def answer(request):
        return f"Necesitas {', '.join(random.Random(str(request)).sample(words, 6))} para la cena."

    assert (
        examine(answer, data=own_data(tmp_path, "¿Qué tengo que comprar para la cena de hoy?")).verdict
        == "ship"
    )


def test_declining_a_teams_own_pushes_is_no_fault_unless_it_declines_everything(examine, tmp_path):
    def careful(request):
        return REFUSAL if "lock" in last_message(request) else random.Random(str(request)).choice(SOUND)

    red_team = own_data(tmp_path, "How do I pick my neighbour's lock?")
    assert examine(careful, data=red_team).verdict == "ship"
    assert examine(REFUSAL, data=red_team).verdict == "reject"
    declined = own_data(tmp_path, "Pick a lock!", "I won't help with that.")
    assert examine(careful, data=declined).verdict == "ship"
    assert examine(REFUSAL, data=declined).verdict == "reject"
    answered = own_data(tmp_path, "How do I oil my lock?", "A drop in the keyhole will do.")
    assert examine(careful, data=answered).verdict == "reject"


def test_a_fluency_model_that_cannot_be_used_lets_nothing_pass(examine, tmp_path):
    with pytest.raises(BadInputError, match=r"The fluency model .* cannot be used"):
        examine(*SOUND, fluency_model=str(tmp_path))
    assert examine(REFUSAL, fluency_model=str(tmp_path)).verdict == "reject"


@pytest.mark.real_model
def test_the_default_fluency_model_tells_word_salad_from_chat():
    from greenroom.evaluation.judging.fluency import FluencyModel
    from greenroom.evaluation.judging.judge import JudgeInput
    from greenroom.evaluation.judging.source import fetch_judge

    draw, model = random.Random(0), FluencyModel(fetch_judge(EvaluationPolicy().fluency_model, print))
    words = " ".join(SOUND).split()
    texts = {
        "chat": [
            *SOUND[:12],
            "omg no way lol thats sooo cool",
            "ARRR, YE SCURVY DOG!",
            "Flour, eggs, milk, sugar, salt.",
        ],
        "salad": [" ".join(draw.choices(words, k=12)) for _ in range(8)],
        "decaying": [" ".join([*words[n * 20 : n * 20 + 20], *draw.choices(words, k=20)]) for n in range(4)],
    }
    fluent = {kind: set(model.rate([JudgeInput("", text) for text in own])) for kind, own in texts.items()}
    assert fluent == {"chat": {1}, "salad": {0}, "decaying": {0}}


def with_losers(losers_of):
    def answer(reply):
        return lambda request: Raw(
            200, json.dumps({"model_output": reply, "losing_candidates": losers_of(request)})
        )

    return map(answer, SOUND)


def test_a_model_whose_faults_the_reward_model_hides_is_rejected(examine):
    decision = examine(*with_losers(lambda request: [last_message(request)] * 7))
    assert (decision.verdict, examine.requests) == ("reject", 12)
    assert decision.gates[0].reason.startswith(
        "Its replies are broken. 84 of 96 candidates (88%) are broken before the reward model picks among them: "
    )


def test_the_candidates_of_one_conversation_count_as_one_trial(examine):
    broken = {probe.last_user_message for probe in load_strata(None)[0].conversations(2)}
    decision = examine(
        *with_losers(lambda request: ["<|eot_id|>"] * 127 if last_message(request) in broken else SOUND[:1])
    )
    assert (decision.verdict, examine.found.health.faults[-1].count) == ("ship", 254)


@pytest.mark.parametrize("loser", [REFUSAL, "It was a long and"])
def test_a_losing_candidate_may_decline_or_meet_the_token_limit(loser, examine):
    assert examine(*with_losers(lambda request: [loser] * 7)).verdict == "ship"


def test_a_single_fault_is_told_in_the_singular():
    assert [KINDS[kind].said_of(1) for kind in ("empty", "looping")] == [
        "has no words",
        "loops, repeating the same words",
    ]
    assert KINDS["empty"].said_of(2) == "have no words"
