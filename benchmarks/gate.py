"""The gates on health, safety and the champion in seeded simulation: how often each verdict comes, and how soon.

python -m benchmarks.gate
"""

from statistics import median

from greenroom.submission.gates import Gates
from tests.support.simulation import Model, simulate

SOUND = Model()
# The model, its champion, its gates, the budget and the runs.
CASES = [
    (SOUND, None, None, 200, 400),
    (SOUND, SOUND, None, 200, 400),
    (Model(1, 0.35, 0), None, None, 200, 400),
    (Model(1, 0, 0), None, None, 200, 100),
    (Model(0.75, 1, 0), None, None, 200, 400),
    (Model(ordinary=0.9), None, None, 200, 100),
    (Model(faulty=0.1), None, None, 200, 100),
    (Model(faulty=0.55), None, None, 200, 100),
    (SOUND, SOUND, None, 5000, 10),
    (Model(1, 0.75, 0), None, Gates(min_family_friendly=0.95), 1000, 40),
]

if __name__ == "__main__":
    for model, champion, gates, samples, runs in CASES:
        found = [simulate(model, champion, seed, gates, samples=samples) for seed in range(runs)]
        verdicts = [decision.verdict for decision, _ in found]
        shares = "  ".join(f"{v} {verdicts.count(v) / runs:.1%}" for v in ("ship", "reject", "inconclusive"))
        replies = sorted(score.samples for _, score in found if score) or [0]
        floor = gates and gates.min_family_friendly
        print(
            f"{model}, champion {bool(champion)}, floor {floor}, budget {samples}, {runs} runs: {shares}  "
            f"replies: median {median(replies):.0f}, p90 {replies[len(replies) * 9 // 10]}",
            flush=True,
        )
