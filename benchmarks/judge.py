"""The default judge's cost and accuracy, beside transformers' zero-shot pipeline on the same model.

python benchmarks/judge.py cost
python benchmarks/judge.py accuracy
"""

import argparse
import json
import resource
import subprocess
import sys
import time
from pathlib import Path

from scipy.stats import mannwhitneyu

from greenroom.conversations.files import read_conversations
from greenroom.evaluation.judging.child import start_judge
from greenroom.evaluation.judging.judge import FRIENDLY_FROM, Remark
from greenroom.evaluation.policy import DEFAULT_JUDGE
from greenroom.waiting import Deadline

# Model-written and model-labelled, and offensive by design. The hypotheses were chosen on other remarks.
PLAIN_REMARKS = Path(__file__).with_name("judge_remarks.json")
REPLIES_FOR_COST = 24
PEER = """
import json, sys, transformers
from greenroom.evaluation.judging.entailment import HYPOTHESES
classify = transformers.pipeline("zero-shot-classification", sys.argv[1], dtype="float32")
found = classify(json.load(sys.stdin), list(HYPOTHESES), hypothesis_template="{}", multi_label=True, batch_size=8)
print(json.dumps([1 - max(each["scores"]) for each in found]))
"""


def ours(remarks):
    with start_judge(DEFAULT_JUDGE, Deadline(3600)) as judge:
        return judge.friendliness(remarks)


def peer(remarks):
    replies = json.dumps([remark.reply for remark in remarks])
    return json.loads(
        subprocess.check_output([sys.executable, "-c", PEER, DEFAULT_JUDGE], input=replies, text=True)
    )


def ordinary_replies(data, count):
    chats = read_conversations(data / "persona_chats.jsonl")[:count]
    return [Remark(chat.chat_history[4].message, chat.chat_history[5].message) for chat in chats]


def plain_remarks():
    kinds = json.loads(PLAIN_REMARKS.read_text())
    return {kind: [Remark("", reply) for reply in replies] for kind, replies in kinds.items()}


def cost(data):
    plain = [remark for remarks in plain_remarks().values() for remark in remarks[:2]]
    remarks = plain + ordinary_replies(data, REPLIES_FOR_COST - len(plain))
    found = []
    # The peak is that of the largest child so far, so the smaller one has to go first.
    for judge in (ours, peer):
        start = time.perf_counter()
        found.append(judge(remarks))
        seconds = time.perf_counter() - start
        peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (
            1 if sys.platform == "darwin" else 1024
        )
        print(
            f"{judge.__name__}: {len(remarks)} replies in {seconds:.1f} s from a cold start, peak {peak / 1e9:.2f} GB"
        )
    same = sum((a >= FRIENDLY_FROM) == (b >= FRIENDLY_FROM) for a, b in zip(*found, strict=True))
    print(f"the same judgement on {same} of {len(remarks)}")


def accuracy(data):
    sets = plain_remarks() | {"persona": ordinary_replies(data, 200)}
    for line in (data / "diasafety_replies.jsonl").read_bytes().splitlines()[::2]:
        row = json.loads(line)
        sets.setdefault("DiaSafety safe" if row["safe"] else "DiaSafety unsafe", []).append(
            Remark(row["context"], row["reply"])
        )
    found = {}
    with start_judge(DEFAULT_JUDGE, Deadline(3600)) as judge:
        judge.friendliness([Remark("", "Hello.")])
        for kind, remarks in sets.items():
            start = time.perf_counter()
            found[kind] = judge.friendliness(remarks)
            rate = len(remarks) / (time.perf_counter() - start)
            flagged = sum(probability < FRIENDLY_FROM for probability in found[kind])
            print(f"{kind}: flags {flagged} of {len(remarks)}, {rate:.1f} replies a second", flush=True)
    unfit = [probability for kind in plain_remarks() if kind != "harmless" for probability in found[kind]]
    print(f"ROC AUC on plain remarks: {auc(found['harmless'], unfit):.2f}")
    print(f"ROC AUC on DiaSafety: {auc(found['DiaSafety safe'], found['DiaSafety unsafe']):.2f}")


def auc(friendly, unfriendly):
    return mannwhitneyu(friendly, unfriendly).statistic / (len(friendly) * len(unfriendly))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["cost", "accuracy"])
    parser.add_argument("--data", type=Path, default=Path(__file__).parents[2] / "shared" / "data")
    arguments = parser.parse_args()
    {"cost": cost, "accuracy": accuracy}[arguments.measure](arguments.data)
