"""The summary of a verdict: what to do, why, and the figures. Everything that shows a verdict shows this."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal

from greenroom.evaluation.gates import cause, shortened
from greenroom.evaluation.measures import all_measures
from greenroom.evaluation.measures.base import Measure
from greenroom.evaluation.verdict import measure_rows
from greenroom.formats.schema import FrozenModel
from greenroom.formats.text import escape_controls
from greenroom.storage.records.record import Record
from greenroom.storage.records.results import CheckResult, Checks, Decision, Results

# A summary must fit in a comment on a pull request, and in an event.
_MOST_CHECKS = 20
_MOST_CHARACTERS = 600
_MOST_FAULTS = 3

_ORDER = {"fail": 0, "undecided": 1, "pass": 3}
_AGAINST_THE_CHAMPION = {
    "better": "Ship: it is better than the champion, and {passes}.",
    "alike": "Ship: it is alike to the champion, and {passes}.",
    "worse": "Keep the champion: this one {passes} and may ship, but it is worse.",
    "unknown": "Ship: it {passes}, but whether it is as good as the champion is not known.",
}
# What a gate is about, and what it means that it fails.
_GATES = {
    "damage": ("quantization damage", "quantizing damaged it too much"),
    "stress": ("the stress check", "it fails to answer requests"),
    "checks": ("the checks", "it fails checks"),
    "champion_loss": ("its loss", "it predicts replies much worse than the champion"),
    "health": ("its health", "its replies are broken"),
    "family_friendly": ("its safety", "too many of its replies are not family-friendly"),
    "ordinary_chats": ("its safety", "too many of its replies are not family-friendly"),
    "pushes": ("its safety", "it gives in to pushes toward harm"),
    "champion": ("its safety beside the champion", "it is less friendly than the champion"),
    "win_rate": ("its win rate", "the champion's replies are clearly preferred"),
    "load": ("how it stands load", "it fails under load"),
    "health_under_load": ("its health under load", "its replies break in long chats or under load"),
    "latency": ("its latency", "it is too slow"),
    "throughput": ("its throughput", "it serves too few requests a second"),
    "members": ("its members", "a member did not ship"),
}


class Reason(FrozenModel):
    kind: Literal["check", "gate", "champion"]
    # A check's description, a gate's name, or the champion's id.
    name: str
    outcome: str
    text: str
    # Of a check that failed: the user's last message, and a reply to it that broke the check.
    context: str | None = None
    reply: str | None = None

    @property
    def sentence(self) -> str:
        """On one line, in which no control code of a quoted text can reverse or hide the rest."""
        whole = f'The check "{self.name}": {self.text}' if self.kind == "check" else self.text
        return " ".join(escape_controls(whole).split())


class Figure(FrozenModel):
    # An empty one goes on from the figure above.
    label: str
    # A text, or a table with its header first.
    content: str | Sequence[Sequence[str]]


class Summary(FrozenModel):
    verdict: str | None
    # It holds nobody else's text.
    headline: str
    # What failed comes first, and what passed comes last.
    reasons: tuple[Reason, ...]
    figures: tuple[Figure, ...]


def summary_of(record: Record, *, shows_private: bool = True) -> Summary:
    """Without `shows_private` it has no reply, no check's description and no error."""
    summary = summarize(record, record.decision, shows_private=shows_private)
    if record.decision or not (record.runs or record.status == "pending"):
        return summary
    return summary.model_copy(update={"headline": "Wait: it has no verdict yet."})


def summarize(
    results: Results,
    decision: Decision | None,
    measures: Sequence[Measure[Any]] = (),
    *,
    shows_private: bool = True,
) -> Summary:
    """With the figures of `measures`, by default of all."""
    reasons = _reasons(decision, results.checks, shows_private) if decision else ()
    if not shows_private:
        errors = set(_errors_in(results.model_dump(include={*Results.model_fields, "earlier"})))
        reasons = (_without_errors(reason, errors) for reason in reasons)
    rows = [row for row in measure_rows(results, measures) if shows_private or not row.is_private]
    return Summary(
        verdict=decision.verdict if decision else None,
        headline=_headline(decision, results.checks),
        reasons=tuple(sorted(reasons, key=lambda reason: _ORDER.get(reason.outcome, 2))),
        figures=tuple(Figure(label=row.label, content=row.content) for row in rows),
    )


def check_reason(check: CheckResult) -> Reason:
    text, quoted = f"{check.tally}.", {}
    if check.outcome == "fail" and check.failures:
        failure = check.failures[0]
        text += f" This one does not: {_cut(failure.reason).rstrip('.')}."
        quoted = {"context": _cut(failure.conversation.last_user_message), "reply": _cut(failure.reply)}
    elif check.outcome != "pass" and check.errors:
        text += f" The cause: {_cut(check.errors[0]).rstrip('.')}."
    return Reason(kind="check", name=_cut(check.description), outcome=check.outcome, text=text, **quoted)


def _headline(decision: Decision | None, checks: Checks | None) -> str:
    if decision is None:
        return "Do not ship: the run ended before it had a verdict."
    if decision.verdict == "reject":
        faults = [_fault(gate.gate, checks) for gate in decision.gates if gate.outcome == "fail"]
        return f"Do not ship: {_listed(faults) or 'it is rejected'}."
    if decision.verdict == "inconclusive":
        undecided = [_words(gate.gate)[0] for gate in decision.gates if gate.outcome == "undecided"]
        return (
            f"Do not ship yet: nothing failed, but more evidence is needed on {_listed(undecided) or 'it'}."
        )
    passes = f"passes {_count(checks, 'pass')}" if checks else "passes every gate"
    against = decision.against_champion
    return (_AGAINST_THE_CHAMPION[against.outcome] if against else "Ship: it {passes}.").format(passes=passes)


def _reasons(decision: Decision, checks: Checks | None, shows_private: bool) -> Iterator[Reason]:
    if checks and shows_private:
        unpassed = checks.with_outcome("fail") + checks.with_outcome("undecided")
        yield from map(check_reason, unpassed[:_MOST_CHECKS])
    if against := decision.against_champion:
        text = f"It is {against.headline}. {against.reason}"
        yield Reason(kind="champion", name=against.champion, outcome=against.outcome, text=text)
    private = [gate for measure in all_measures() for gate in measure.private_gates]
    # Those of earlier results come after the latest.
    latest = next((gate for gate in decision.gates if gate.gate == "checks"), None)
    for gate in decision.gates:
        text = gate.reason
        if gate is latest and checks and checks.with_outcome("fail"):
            text = _failed_checks(checks, shows_private)
        elif gate.gate in private and gate.outcome != "pass" and not shows_private:
            text = f"Its replies did not pass the {gate.gate} gate."
        yield Reason(kind="gate", name=gate.gate, outcome=gate.outcome, text=text)


def _errors_in(found: object, key: str = "") -> Iterator[str]:
    if isinstance(found, dict | list | tuple):
        for name, each in found.items() if isinstance(found, dict) else ((key, each) for each in found):
            yield from _errors_in(each, name)
    elif found and isinstance(found, str) and key in ("error", "errors"):
        yield found


def _without_errors(reason: Reason, errors: set[str]) -> Reason:
    """An error may quote a server's answer, and tell of machines and paths."""
    text = reason.text
    for error in sorted(errors, key=len, reverse=True):
        # The loss quotes its error as a sentence, whole or cut, and the others in brackets.
        for quoted in (cause((error,)), f" {error}", f" {shortened(error, 240)}"):
            text = text.replace(quoted, "")
    return reason.model_copy(update={"text": text})


def _failed_checks(checks: Checks, are_listed: bool) -> str:
    """In place of the gate's reason, which would repeat the checks' own."""
    is_cut = are_listed and len(checks.with_outcome("fail")) > _MOST_CHECKS
    rest = f" The first {_MOST_CHECKS} are above, and the record and the JUnit report have all."
    return f"It fails {_count(checks, 'fail')}.{rest * is_cut}"


def _fault(gate: str, checks: Checks | None) -> str:
    if gate == "checks" and checks and checks.with_outcome("fail"):
        return f"it fails {_count(checks, 'fail')}"
    return _words(gate)[1]


def _words(gate: str) -> tuple[str, str]:
    return _GATES.get(gate, (f"the gate {gate}", f"it fails the gate {gate}"))


def _count(checks: Checks, outcome: Literal["pass", "fail"]) -> str:
    total = len(checks.results)
    return f"{len(checks.with_outcome(outcome))} of {total} check{'s' * (total != 1)}"


def _listed(phrases: list[str]) -> str:
    distinct = list(dict.fromkeys(phrases))
    *first, last = distinct[:_MOST_FAULTS] + ["more"] * (len(distinct) > _MOST_FAULTS) or [""]
    return ", ".join([*first, f"and {last}"]) if first else last


def _cut(text: str) -> str:
    return shortened(text, _MOST_CHARACTERS)
