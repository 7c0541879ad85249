"""What a submission's page draws."""

from dataclasses import dataclass
from typing import Literal

from markupsafe import Markup

from greenroom.registry.record import Record
from greenroom.report.page import champion_charts, latency_chart, score_chart
from greenroom.stages import STAGES, Stage

State = Literal["done", "running", "failed", "waiting", "skipped"]


@dataclass(frozen=True)
class Bar:
    name: str
    state: State
    stage: Stage | None
    # Where it begins and how long it is, as shares of the whole time.
    start: float
    length: float


def timeline(record: Record) -> list[Bar]:
    is_busy = record.status == "pending" or bool(record.runs)
    states = {name: _state(record.stage(name), is_busy) for name in STAGES}
    seconds = {stage.name: stage.seconds for stage in record.stages}
    # One that is running has no time yet, so its bar only shows where it began.
    so_far = sum(seconds.values())
    seconds |= {name: max(so_far / 3, 1) for name, state in states.items() if state == "running"}
    total = sum(seconds.values()) or 1
    bars, start = [], 0.0
    for name, state in states.items():
        length = seconds.get(name, 0) / total
        bars.append(Bar(name, state, record.stage(name), start, length))
        start += length
    return bars


def charts(record: Record) -> dict[str, list[Markup]]:
    """The report's own, under their headings."""
    sweeps = (record.sweep.levels, record.sweep.open_loop) if record.sweep else ()
    drawn = {
        "Latency against load": [latency_chart(levels) for levels in sweeps if levels],
        "Family-friendly score": list(filter(None, [score_chart(record)])),
        "Scored beside the champion": champion_charts(record),
    }
    return {title: figures for title, figures in drawn.items() if figures}


def _state(stage: Stage | None, is_busy: bool) -> State:
    if stage is None:
        return "waiting" if is_busy else "skipped"
    if stage.error is None:
        return "done"
    # A stage is on the record as unfinished, with no time, from the moment that it begins.
    return "running" if is_busy and not stage.seconds else "failed"
