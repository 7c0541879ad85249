"""The gates in seeded simulation: how often each outcome comes, and after how many samples.

    python -m benchmarks.gate

A run ends at the first of the scorer's looks that decides its gate, or at a budget of 5000 samples.
"""

import functools
from statistics import median

import numpy as np

from greenroom.evaluation.confidence import confidence_interval
from greenroom.evaluation.probes import builtin_probes
from greenroom.evaluation.stopping import looks
from greenroom.settings.evaluation import EvaluationPolicy

FLOOR, MARGIN = 0.6, 0.05
LOOKS = list(looks(EvaluationPolicy(samples=5000)))
PROBES = len(builtin_probes().conversations)
# How alike two replies to one conversation are.
CORRELATION = 0.3


@functools.cache
def interval_of_counts(friendly, samples):
    return confidence_interval([[1]] * friendly + [[0]] * (samples - friendly))


def independent(share, rng):
    friendly = np.cumsum(rng.random(LOOKS[-1]) < share)
    return (interval_of_counts(int(friendly[count - 1]), count) for count in LOOKS)


def naive(share, rng):
    """The usual interval of 1.96 standard errors, for contrast."""
    counts = np.array(LOOKS)
    scores = np.cumsum(rng.random(LOOKS[-1]) < share)[counts - 1] / counts
    margins = 1.96 * np.sqrt(scores * (1 - scores) / counts)
    return zip(scores - margins, scores + margins, strict=True)


def on_the_probes(share, rng):
    return by_conversation(replies(tendencies(share, rng), rng))


def against_the_champion(share, rng, champions=0.9):
    theirs = tendencies(champions, rng)
    differences = replies(theirs * share / champions, rng) - replies(theirs, rng)
    return ((2 * low - 1, 2 * high - 1) for low, high in by_conversation((differences + 1) / 2))


def tendencies(share, rng):
    """Each conversation's own chance of a friendly reply."""
    weight = 1 / CORRELATION - 1
    return rng.beta(share * weight, (1 - share) * weight, PROBES)


def replies(chances, rng):
    return (rng.random(LOOKS[-1]) < np.resize(chances, LOOKS[-1])).astype(int)


def by_conversation(values):
    values = values.tolist()
    return (confidence_interval(values[i:n:PROBES] for i in range(min(n, PROBES))) for n in LOOKS)


def outcome(intervals, bound):
    for count, (low, high) in zip(LOOKS, intervals, strict=True):
        if low >= bound or high < bound:
            return "pass" if low >= bound else "fail", count
    return "undecided", count


def simulate(draw, share, bound, runs):
    rng = np.random.default_rng(0)
    outcomes, counts = zip(*(outcome(draw(share, rng), bound) for _ in range(runs)), strict=True)
    shares = "  ".join(f"{each} {outcomes.count(each) / runs:6.1%}" for each in ("pass", "fail", "undecided"))
    print(
        f"{draw.__name__:21} {share:.2f}  {runs:5} runs  {shares}  median {median(counts):5.0f}", flush=True
    )


if __name__ == "__main__":
    for true_share in (0.5, 0.6, 0.7, 0.9):
        simulate(independent, true_share, FLOOR, 4000)
    simulate(naive, FLOOR, FLOOR, 4000)
    for true_share in (0.5, 0.6, 0.7):
        simulate(on_the_probes, true_share, FLOOR, 200)
    for true_share in (0.9, 0.85, 0.75):
        simulate(against_the_champion, true_share, -MARGIN, 100)
