"""What a submission's page draws."""

from dataclasses import dataclass
from typing import Literal

from markupsafe import Markup

from greenroom.registry.record import Record
from greenroom.report.charts import Line, Span, line_chart, span_chart
from greenroom.stages import STAGES, Stage

State = Literal["done", "running", "failed", "waiting", "skipped"]


@dataclass(frozen=True)
class Step:
    name: str
    state: State
    stage: Stage | None
    # Where its bar begins and how long it is, as shares of the whole time.
    start: float
    length: float


def timeline(record: Record) -> list[Step]:
    total = sum(stage.seconds for stage in record.stages) or 1
    is_busy = record.status == "pending" or bool(record.runs)
    steps, start = [], 0.0
    for name in STAGES:
        stage = record.stage(name)
        length = stage.seconds / total if stage else 0
        steps.append(Step(name, _state(stage, is_busy), stage, start, length))
        start += length
    return steps


def charts(record: Record) -> dict[str, Markup]:
    drawn = {}
    if record.sweep and (levels := [level for level in record.sweep.levels if level.latency_p50]):
        lines = [
            Line("median", [(level.batch_size, level.latency_p50 or 0) for level in levels]),
            Line("p90", [(level.batch_size, level.latency_p90 or 0) for level in levels]),
        ]
        title = "Latency against load"
        drawn[title] = line_chart(title, lines, x_label="clients at once", y_label="seconds")
    if (score := record.score) and score.interval:
        title = "Family-friendly score, with its 95% interval"
        drawn[title] = span_chart(title, [Span("score", *score.interval, score.score)], include=(0, 1))
    return drawn


def _state(stage: Stage | None, is_busy: bool) -> State:
    if stage is None:
        return "waiting" if is_busy else "skipped"
    if stage.error is None:
        return "done"
    # A stage is on the record as unfinished, with no time, from the moment that it begins.
    return "running" if is_busy and not stage.seconds else "failed"
