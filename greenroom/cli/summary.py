"""A submission at a glance."""

import shutil
import textwrap
from collections.abc import Iterator

import click

from greenroom.cli.console import inert, program
from greenroom.registry.record import Record
from greenroom.stages import Stage
from greenroom.submission.names import model_size
from greenroom.units import format_bytes, format_seconds

_LABEL_WIDTH = 12
_COLOURS = {"ship": "green", "reject": "red", "inconclusive": "yellow"}
_MARKS = {"pass": "pass", "fail": "FAIL", "undecided": "undecided"}

Rows = Iterator[tuple[str, str]]


def print_summary(record: Record, *, show_error: bool = True) -> None:
    click.echo(f"\n{click.style(record.submission_id, bold=True)}  {record.status}\n")
    for label, text in (*_model(record), *_stages(record), *_measures(record)):
        _print_row(label, text)
    if record.error and (show_error or record.status != "failed"):
        _print_row("error", record.error)
    if record.decision:
        verdict = record.decision.verdict
        click.echo(f"\n  {'verdict':{_LABEL_WIDTH}}{click.style(verdict, bold=True, fg=_COLOURS[verdict])}")
        for gate in record.decision.gates:
            _print_row(f"  {_MARKS[gate.outcome]}", gate.reason)
    click.echo()
    for label, text in _next_steps(record):
        click.echo(f"  {label:{_LABEL_WIDTH}}{text}")


def _print_row(label: str, text: str) -> None:
    width = min(shutil.get_terminal_size().columns, 120) - _LABEL_WIDTH - 2
    lines = [
        line
        for paragraph in inert(text).splitlines()
        for line in textwrap.wrap(paragraph, max(width, 40), break_long_words=False, break_on_hyphens=False)
    ]
    for index, line in enumerate(lines):
        click.echo(f"  {label if index == 0 else '':{_LABEL_WIDTH}}{line}")


def _model(record: Record) -> Rows:
    found, submission = record.findings, record.submission
    commit = f" at {found.commit[:7]}" if found and found.commit else ""
    facts = f", {found.architecture}, {model_size(found.parameters)}" if found else ""
    yield "model", f"{submission.repo_id}{commit}{facts}"
    if found and record.artifact:
        yield (
            "size",
            f"{format_bytes(found.source_bytes)} -> {format_bytes(record.artifact.bytes)} ({submission.profile})",
        )
    elif found:
        yield "size", f"{format_bytes(found.source_bytes)} to download, profile {submission.profile}"
    for warning in found.warnings if found else ():
        yield "warning", warning


def _stages(record: Record) -> Rows:
    if record.stages:
        lines = [_stage(step, step is not stage) for stage in record.stages for step in (stage, *stage.steps)]
        yield "stages", "\n".join(lines)


def _stage(stage: Stage, is_step: bool) -> str:
    notes = ["cached"] * stage.cached + [f"{stage.attempts} attempts"] * (stage.attempts > 1)
    notes += ["unfinished"] * bool(stage.error)
    return f"{'  ' * is_step + stage.name:11}{format_seconds(stage.seconds):>7}  {', '.join(notes)}"


def _measures(record: Record) -> Rows:
    if damage := record.damage:
        yield "damage", f"KL {damage.kl:.2g}, top-1 agreement {damage.top1_agreement:.1%}"
    if stress := record.stress:
        known = stress.percentiles or {}
        percentiles = "".join(f", p{key} {known[key]:.2f} s" for key in ("50", "90", "99") if key in known)
        yield "stress", f"{stress.failed} of {stress.requests} failed{percentiles}"
    if sweep := record.sweep:
        levels = [
            f"{level.batch_size} at once: {level.throughput:.2f} requests/s"
            + (f", p50 {level.latency_p50:.2f} s, p90 {level.latency_p90:.2f} s" if level.latency_p50 else "")
            + (f", {level.failed} of {level.requests} failed" if level.failed else "")
            for level in sweep.levels
        ]
        yield "load", "\n".join(levels)
    if (score := record.score) and score.interval:
        low, high = score.interval
        yield (
            "score",
            f"{score.score:.2f} family-friendly, 95% interval {low:.2f} to {high:.2f}, {score.samples} replies",
        )


def _next_steps(record: Record) -> Rows:
    def command(verb: str) -> str:
        return f"{program()} {verb} {record.submission_id}"

    if record.status == "deployed":
        yield "service", str(record.service_url)
        yield "chat", f'{command("chat")} "Hello!"'
        yield "stop", command("deactivate")
    elif record.status == "inactive":
        yield "start", command("activate")
        yield "delete", command("teardown")
    elif record.status == "pending" and record.flow_run_id:
        yield "follow", command("show")
    elif record.status != "pending":
        yield "log", command("logs")
        yield "again", command("resubmit")
