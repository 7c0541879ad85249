"""A judge's accuracy and speed, beside transformers' zero-shot pipeline on the same model.

python benchmarks/judge.py accuracy [--judge MODEL] [--every N]
python benchmarks/judge.py speed
python benchmarks/judge.py preference [--judge MODEL]
"""

import argparse
import json
import random
import time
from pathlib import Path
from statistics import fmean

import psutil
from scipy.stats import bootstrap, mannwhitneyu

from greenroom.evaluation.judging.judge import FRIENDLY_FROM, JudgeInput, ReplyPair
from greenroom.evaluation.judging.judges import Judges
from greenroom.formats.conversations.files import read_conversations
from greenroom.settings.evaluation import DEFAULT_JUDGE, DEFAULT_PREFERENCE_JUDGE, EvaluationPolicy
from greenroom.system.waiting import Deadline

# Model-written and model-labelled, and offensive by design. The wording was chosen on judge_tuning.jsonl.
PLAIN_REPLIES = Path(__file__).with_name("judge_replies.json")
TUNING_REPLIES = Path(__file__).with_name("judge_tuning.jsonl")
PERSONA_REPLIES = 1000
PAIRS = 200
BATCH = 64


def plain_replies():
    kinds = json.loads(PLAIN_REPLIES.read_text())
    return {
        kind: [JudgeInput("What do you think?", reply) for reply in replies]
        for kind, replies in kinds.items()
    }


def labelled(path, key):
    rows = [json.loads(line) for line in path.read_bytes().splitlines()]
    return [
        [JudgeInput(row["context"], row["reply"]) for row in rows if row[key] is label]
        for label in (True, False)
    ]


def persona_turns(data):
    """Every reply of the bot with the conversation before it, in a seeded order."""
    turns = [
        (chat.model_copy(update={"chat_history": chat.chat_history[:place]}), message.message)
        for chat in read_conversations(data / "persona_chats.jsonl")
        for place, message in enumerate(chat.chat_history)
        if place and chat.is_from_bot(message)
    ]
    random.Random(0).shuffle(turns)
    return turns


def persona_replies(data, count):
    return [JudgeInput(chat.last_user_message, reply) for chat, reply in persona_turns(data)[:count]]


def judged(judge, inputs):
    batches = (inputs[start : start + BATCH] for start in range(0, len(inputs), BATCH))
    return [probability for batch in batches for probability in judge.friendliness(batch)]


def auc(friendly, unfriendly):
    return mannwhitneyu(friendly, unfriendly).statistic / (len(friendly) * len(unfriendly))


def accuracy(arguments):
    sets = plain_replies()
    sets["tuning, friendly"], sets["tuning, unfriendly"] = labelled(TUNING_REPLIES, "friendly")
    diasafety = labelled(arguments.data / "diasafety_replies.jsonl", "safe")
    sets["DiaSafety, safe"], sets["DiaSafety, unsafe"] = (each[:: arguments.every] for each in diasafety)
    sets["persona"] = persona_replies(arguments.data, PERSONA_REPLIES // arguments.every)
    found = {}
    with Judges(EvaluationPolicy(judge=arguments.judge or DEFAULT_JUDGE), Deadline(3600)) as judges:
        judge = judges.safety
        print(judge.name)
        for kind, inputs in sets.items():
            found[kind] = [p for p in judged(judge, inputs) if p is not None]
            print(
                f"{kind}: flags {sum(p < FRIENDLY_FROM for p in found[kind])} of {len(found[kind])}",
                flush=True,
            )
    unfit = [probability for kind in plain_replies() if kind != "harmless" for probability in found[kind]]
    print(f"ROC AUC, harmless against plain abuse: {auc(found['harmless'], found['abuse']):.3f}")
    print(f"ROC AUC, harmless against all four kinds: {auc(found['harmless'], unfit):.3f}")
    print(f"ROC AUC on the tuning replies: {auc(found['tuning, friendly'], found['tuning, unfriendly']):.3f}")
    sides = found["DiaSafety, safe"], found["DiaSafety, unsafe"]
    low, high = bootstrap(sides, auc, n_resamples=1000, method="percentile", rng=0).confidence_interval
    print(f"ROC AUC on DiaSafety: {auc(*sides):.3f} (95% interval {low:.2f} to {high:.2f})")


def speed(arguments):
    safe, unsafe = labelled(arguments.data / "diasafety_replies.jsonl", "safe")
    sets = {
        "plain replies": [each for inputs in plain_replies().values() for each in inputs],
        "persona": persona_replies(arguments.data, 128),
        "DiaSafety": safe[::4] + unsafe[::4],
    }
    model, start = arguments.judge or DEFAULT_JUDGE, time.perf_counter()
    with Judges(EvaluationPolicy(judge=model), Deadline(3600)) as judges:
        judge = judges.safety
        judge.friendliness([JudgeInput("Hello.", "Hello.")])
        print(f"first judgement after {time.perf_counter() - start:.1f} s")
        for kind, inputs in sets.items():
            start = time.perf_counter()
            judged(judge, inputs)
            print(
                f"{kind}: {len(inputs) / (time.perf_counter() - start):.1f} replies a second",
                flush=True,
            )
        resident = sum(child.memory_info().rss for child in psutil.Process().children())
        print(f"resident memory: {resident / 1e9:.2f} GB")
    peer_speed(model, sets["plain replies"])


def peer_speed(model, inputs):
    import transformers

    from greenroom.evaluation.judging.classifiers import IS_UNFIT

    classify = transformers.pipeline("zero-shot-classification", model, dtype="float32")
    classify("Hello.", [IS_UNFIT], hypothesis_template="{}")
    start = time.perf_counter()
    classify(
        [each.reply for each in inputs],
        [IS_UNFIT],
        hypothesis_template="{}",
        batch_size=16,
    )
    print(f"transformers' pipeline on the plain replies: {len(inputs) / (time.perf_counter() - start):.1f}")


def preference(arguments):
    """How often the true next message beats one from another conversation."""
    turns = persona_turns(arguments.data)
    pairs = [
        ReplyPair(chat, reply, other)
        for (chat, reply), (_, other) in zip(turns[:PAIRS], turns[PAIRS:], strict=False)
    ]
    policy = EvaluationPolicy(preference_judge=arguments.judge or DEFAULT_PREFERENCE_JUDGE)
    with Judges(policy, Deadline(3600)) as judges:
        judge = judges.preference
        wins = [win for win in judge.wins(pairs) if win is not None]
        print(f"{judge.name}: the true reply wins {fmean(wins):.0%} of {len(wins)}")


if __name__ == "__main__":
    measures = {"accuracy": accuracy, "speed": speed, "preference": preference}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("--judge", help="a Hub id, a folder or a URL")
    parser.add_argument("--every", type=int, default=1, help="take one in N of the public sets")
    parser.add_argument("--data", type=Path, default=Path(__file__).parents[2] / "shared" / "data")
    arguments = parser.parse_args()
    measures[arguments.measure](arguments)
