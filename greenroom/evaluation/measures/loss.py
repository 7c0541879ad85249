"""The loss: how well the service predicts held-out replies, beside the champion.

It needs no judge and no sampling, and goes through each side's own prompt format and tokenizer.

Preference tuning leaves a model too sure of itself, so its plain loss rises though it ranks words as before.
Here the likeliest tokens' log-probabilities are scaled by one factor, and beyond them probability falls as a
power of the rank. Factor and power are fitted to the text. So no temperature changes the result, any engine
can give what it needs, and it is still a distribution over tokens, whose bits compare across tokenizers.

numpy and scipy load late, since showing a result does without them.
"""

import logging
import math
import textwrap
from collections.abc import Iterator, Sequence
from statistics import fmean, stdev
from typing import Any

from markupsafe import Markup
from pydantic import ValidationError

from greenroom.errors import DeadlineError, GreenroomError
from greenroom.evaluation.backoff import Backoff
from greenroom.evaluation.champion import loss_text
from greenroom.evaluation.endpoint import Endpoint
from greenroom.evaluation.gates import MAX_LOSS_RISE, Finding, gate_results, has_champion_gates, shortened
from greenroom.evaluation.measures.base import Row, ServiceMeasure
from greenroom.evaluation.probes import builtin_probes, load_probes
from greenroom.evaluation.subject import SampledModel, Subject
from greenroom.formats.charts import Span, span_chart
from greenroom.formats.conversations.conversation import Conversation
from greenroom.formats.schema import FrozenModel
from greenroom.serving.engine import TOP_LOGPROBS, Prediction
from greenroom.storage.records.results import HELD_OUT, GateResult, Interval, Loss, Sample
from greenroom.submission.gates import Gates
from greenroom.system import progress
from greenroom.system.digests import key_of

logger = logging.getLogger(__name__)

FEWEST_REPLIES = 12
# Both sides read the same text, and it must fit the shorter context.
_CHARACTERS = 200
# Ranks go up to the largest vocabulary in use.
_RANKS = 2**18
# Raise it when the bits are computed otherwise, so that saved ones are not compared with new ones.
_METHOD = 1

_HeldOut = Sequence[tuple[Conversation, str]]


class LossMeasure(ServiceMeasure[Loss]):
    name = "loss"
    result_type = Loss
    title = "Loss against the champion"
    finds_only_symptoms = True

    def run(self, subject: Subject) -> Loss | None:
        if (champion := subject.champion) is None:
            return None
        name, held_out = held_out_replies(subject.policy.data, subject.policy.held_out_replies)
        found = Loss(champion=champion.name, held_out=name, replies=len(held_out))
        try:
            theirs, ours = (_saved_bits(side, held_out, subject) for side in (champion, subject.model))
        except DeadlineError:
            raise
        except GreenroomError as error:
            logger.warning("The loss cannot be compared with the champion's. %s", error)
            return found.model_copy(update={"error": str(error)})
        change, interval = relative_change(ours, theirs)
        size = sum(len(reply.encode()) for _, reply in held_out)
        per_byte = {"bits_per_byte": sum(ours) / size, "champion_bits_per_byte": sum(theirs) / size}
        return found.model_copy(update={"change": change, "interval": interval, **per_byte})

    def conditions(self, result: Loss) -> str:
        return f"{result.replies} held-out replies of {result.held_out}"

    def settles(self, latest: Loss, earlier: Loss, subject: Subject) -> bool:
        """Also against another champion: what counts is the one that it would replace."""
        return not latest.error and latest.held_out == earlier.held_out and latest.replies >= earlier.replies

    def gates(self, result: Loss | None, bounds: Gates) -> list[GateResult]:
        return gate_results(champion_loss=_rise(result) if result and has_champion_gates(bounds) else None)

    def fields(self, result: Loss | None) -> dict[str, Any]:
        """It is public as a part of `champion_comparison`."""
        return {}

    def rows(self, result: Loss) -> Iterator[Row]:
        if result.interval:
            yield Row("loss", f"{result.bits_per_byte:.3f} bits a byte, {loss_text(result)}")

    def brief_rows(self, result: Loss, other: Loss | None) -> Iterator[tuple[str, str]]:
        if result.interval:
            yield "loss", f"{result.change:+z.1%} against {result.champion}"

    def charts(self, result: Loss, bounds: Gates) -> Iterator[Markup]:
        if result.interval and result.change is not None:
            low, high = result.interval
            span = Span("change of the loss, in %", 100 * low, 100 * high, 100 * result.change)
            limit = (f"limit {MAX_LOSS_RISE:.0%}", 100 * MAX_LOSS_RISE)
            title = f"The calibrated loss against {result.champion}"
            yield span_chart(title, [span], include=(0,), mark=limit)


LOSS = LossMeasure()


def _rise(loss: Loss) -> Finding:
    if loss.change is None or loss.interval is None:
        unchecked = f"The loss could not be compared with that of the champion {loss.champion}"
        return "undecided", f"{unchecked}: {shortened(loss.error or '', 240)} Fix that and score again."
    found = f"Its calibrated loss is {loss_text(loss)}"
    if loss.interval[0] > MAX_LOSS_RISE:
        causes = "A wrong chat template or tokenizer does that, as does a bad merge or training run"
        return "fail", f"{found}, so it predicts replies more than {MAX_LOSS_RISE:.0%} worse. {causes}."
    if loss.change > MAX_LOSS_RISE:
        advice = "score again with more (--set held_out_replies=N)"
        doubt = f"which leaves open whether it is more than {MAX_LOSS_RISE:.0%} worse"
        return "undecided", f"{found}, {doubt}; {advice}."
    return "pass", f"{found}, within the {MAX_LOSS_RISE:.0%} allowed."


def held_out_replies(data: str | None, most: int) -> tuple[str, _HeldOut]:
    replies = load_probes(data).held_out()
    if len(replies) < FEWEST_REPLIES:
        logger.info("%s has fewer than %d replies to a user, so the loss is on ours", data, FEWEST_REPLIES)
        data, replies = None, builtin_probes().held_out()
    name = f"{load_probes(data).title}@{key_of([(each.transcript, reply) for each, reply in replies])[:12]}"
    # A stop word may end each reply at its first line, so only that is asked for.
    firsts = [(each, textwrap.wrap(reply.strip().partition("\n")[0], _CHARACTERS)) for each, reply in replies]
    return name, [(conversation, lines[0]) for conversation, lines in firsts if lines][:most]


def _saved_bits(side: SampledModel, held_out: _HeldOut, subject: Subject) -> list[float]:
    """A model reads the same replies only once, for all its challengers. A blend's members come and go."""
    if side.members:
        return bits_of(side, held_out, subject)
    log = side.log_of(
        f"{HELD_OUT}@{key_of(_METHOD, [(each.model_dump(), reply) for each, reply in held_out])[:12]}"
    )
    bits = [sample.bits for sample in log.read() if sample.bits is not None]
    if not bits or (subject.fresh and side is subject.model):
        bits = bits_of(side, held_out, subject)
        log.save(Sample(number=n, conversation=n, context="", bits=own) for n, own in enumerate(bits))
    return bits


def bits_of(side: SampledModel, held_out: _HeldOut, subject: Subject) -> list[float]:
    """For each reply. A blend has the mean of its live members'."""
    if not side.services:
        raise GreenroomError(f"{side.name} has no service.")
    each = [calibrated_bits(_predictions(side.name, service, held_out, subject)) for service in side.services]
    return [fmean(bits) for bits in zip(*each, strict=True)]


class _Logprobs(FrozenModel):
    tokens: tuple[Prediction, ...]


def _predictions(
    name: str, service: Endpoint, held_out: _HeldOut, subject: Subject
) -> list[tuple[Prediction, ...]]:
    from greenroom.evaluation.client import RefusedError, call, connect

    found, backoff = [], Backoff(subject.policy.request_timeout, subject.deadline)
    with connect(service, subject.policy.request_timeout) as client:
        for conversation, reply in held_out:
            subject.deadline.check(f"{name} to read the held-out replies")
            try:
                body = conversation.model_dump() | {"reply": reply}
                answer = call(client, service, "logprobs", body, backoff)
                tokens = _Logprobs.model_validate(answer).tokens
            except RefusedError as error:
                if error.status == 404:
                    raise GreenroomError(
                        f"The service of {name} has no route /logprobs: restart it."
                    ) from None
                raise GreenroomError(f"{error}.") from None
            except ValidationError:
                tokens = ()
            if not tokens or any(len(token.top_logprobs) != TOP_LOGPROBS for token in tokens):
                raise GreenroomError(f"The service of {name} gave no log-probabilities.")
            found.append(tokens)
            progress.report(f"Held-out replies, read by {name}", len(found), len(held_out))
    return found


def calibrated_bits(replies: Sequence[Sequence[Prediction]]) -> list[float]:
    """For each reply, from its tokens."""
    import numpy as np
    from scipy import optimize

    tokens = [token for reply in replies for token in reply]
    ranks, logprobs = np.array([t.rank for t in tokens]), np.array([t.top_logprobs for t in tokens])
    gaps = logprobs - logprobs[:, :1]
    gaps /= -gaps.mean() or 1
    own_gap = gaps[np.arange(len(tokens)), ranks.clip(1, TOP_LOGPROBS) - 1]
    depth = np.log(ranks.clip(min=TOP_LOGPROBS) / TOP_LOGPROBS)

    def nats(factor_and_power: np.ndarray) -> np.ndarray:
        factor, power = factor_and_power
        weights = np.exp(factor * gaps)
        total = weights.sum(axis=1) + weights[:, -1] * _weight_of_the_tail(power)
        return np.asarray(np.log(total) - factor * own_gap + power * depth)

    best = optimize.minimize(lambda at: nats(at).mean(), [3, 1.3], bounds=[(0, 100), (0, 10)])
    ends = np.cumsum([len(reply) for reply in replies])
    return [float(own.sum()) / math.log(2) for own in np.split(nats(best.x), ends[:-1])]


def relative_change(ours: Sequence[float], theirs: Sequence[float]) -> tuple[float, Interval]:
    """Of the sum of `ours` from that of `theirs`, with a paired 95% interval by the delta method."""
    from scipy import special

    ratio = sum(ours) / sum(theirs)
    residuals = [our - ratio * their for our, their in zip(ours, theirs, strict=True)]
    error = stdev(residuals) * math.sqrt(len(ours)) / sum(theirs)
    margin = float(special.stdtrit(len(ours) - 1, 0.975) * error)
    return ratio - 1, (ratio - 1 - margin, ratio - 1 + margin)


def _weight_of_the_tail(power: float) -> float:
    """Of all later ranks, relative to the last of the likeliest. The integral is a little over the sum."""
    from scipy import special

    first, last = (TOP_LOGPROBS + 0.5) / TOP_LOGPROBS, (_RANKS + 0.5) / TOP_LOGPROBS
    span = math.log(last / first)
    return float(TOP_LOGPROBS * first ** (1 - power) * span * special.exprel((1 - power) * span))
