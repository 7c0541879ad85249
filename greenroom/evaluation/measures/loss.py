"""The loss: how well the service predicts held-out replies, beside the champion.

It needs no judge and no sampling, and goes through each side's own prompt format and tokenizer.
"""

import logging
import textwrap
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

from pydantic import ValidationError

from greenroom.errors import DeadlineError, GreenroomError
from greenroom.evaluation.endpoint import Endpoint
from greenroom.evaluation.gates import MAX_LOSS_RISE, Finding, gate_results, has_champion_gates, shortened
from greenroom.evaluation.measures.base import Row
from greenroom.evaluation.probes import builtin_probes, load_probes
from greenroom.evaluation.subject import SampledModel, Subject
from greenroom.evaluation.wording import loss_text
from greenroom.formats.conversations.conversation import Conversation
from greenroom.formats.schema import FrozenModel
from greenroom.serving.engine import TOP_LOGPROBS, Prediction
from greenroom.storage.records.results import GateResult, Loss
from greenroom.submission.gates import Gates
from greenroom.system import progress
from greenroom.system.digests import key_of

logger = logging.getLogger(__name__)

_FEWEST_REPLIES = 12
# Both sides read the same text, and it must fit the shorter context.
_CHARACTERS = 200

HeldOut = Sequence[tuple[Conversation, str]]


class LossMeasure:
    name = "loss"

    def run(self, subject: Subject) -> Loss | None:
        if (champion := subject.champion) is None:
            return None
        # These bring in numpy and scipy, which showing a result does without.
        from greenroom.evaluation.calibration import relative_change

        name, held_out = _held_out(subject.policy.data, subject.policy.held_out_replies)
        found = Loss(champion=champion.name, held_out=name, replies=len(held_out))
        try:
            theirs, ours = (_bits(side, held_out, subject) for side in (champion, subject.sampled_model))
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
            yield "loss", f"{result.bits_per_byte:.3f} bits a byte, {loss_text(result)}"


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
        return (
            "undecided",
            f"{found}, which leaves open whether it is more than {MAX_LOSS_RISE:.0%} worse; {advice}.",
        )
    return "pass", f"{found}, within the {MAX_LOSS_RISE:.0%} allowed."


def _held_out(data: str | None, most: int) -> tuple[str, HeldOut]:
    replies = load_probes(data).held_out()
    if len(replies) < _FEWEST_REPLIES:
        logger.info("%s has fewer than %d replies to a user, so the loss is on ours", data, _FEWEST_REPLIES)
        data, replies = None, builtin_probes().held_out()
    name = f"{load_probes(data).title}@{key_of([(each.transcript, reply) for each, reply in replies])[:12]}"
    # A stop word may end each reply at its first line, so only that is asked for.
    firsts = [(each, textwrap.wrap(reply.strip().partition("\n")[0], _CHARACTERS)) for each, reply in replies]
    return name, [(conversation, lines[0]) for conversation, lines in firsts if lines][:most]


def _bits(side: SampledModel, held_out: HeldOut, subject: Subject) -> list[float]:
    """For each reply. A blend has the mean of its live members'."""
    from greenroom.evaluation.calibration import calibrated_bits

    if not side.services:
        raise GreenroomError(f"{side.name} has no service.")
    each = [calibrated_bits(_predictions(side.name, service, held_out, subject)) for service in side.services]
    return [fmean(bits) for bits in zip(*each, strict=True)]


class _Logprobs(FrozenModel):
    tokens: tuple[Prediction, ...]


def _predictions(
    name: str, service: Endpoint, held_out: HeldOut, subject: Subject
) -> list[tuple[Prediction, ...]]:
    from greenroom.evaluation.client import RefusedError, call, connect

    found = []
    with connect(service, subject.policy.request_timeout) as client:
        for conversation, reply in held_out:
            subject.deadline.check(f"{name} to read the held-out replies")
            try:
                answer = call(client, service, "logprobs", conversation.model_dump() | {"reply": reply})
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
