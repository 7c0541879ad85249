"""The report's page, from a record alone."""

from itertools import accumulate

import jinja2
from markupsafe import Markup

from greenroom.evaluation import wording
from greenroom.evaluation.gates import MAX_LOSS_RISE, friendly_floor
from greenroom.evaluation.judging.judge import FRIENDLY_FROM
from greenroom.evaluation.measures.health import HEALTH
from greenroom.evaluation.verdict import measure_rows
from greenroom.formats.units import format_bytes, format_seconds
from greenroom.pipeline.lifecycle.verdict import gates_of
from greenroom.pipeline.public_record import public_record
from greenroom.storage.records.record import Record
from greenroom.storage.records.results import Level
from greenroom.web.charts import Line, Span, line_chart, span_chart

_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("greenroom.web"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_LINES = {"mean": "latency_mean", "p90": "latency_p90", "first token": "ttft_mean"}


def render_report(record: Record) -> str:
    sweep = record.sweep
    return _TEMPLATES.get_template("report.html").render(
        record=record,
        fields=public_record(record),
        wording=wording,
        format_bytes=format_bytes,
        friendly_from=FRIENDLY_FROM,
        health_rows=measure_rows(record, [HEALTH]),
        timeline=_timeline(record),
        load_charts=[latency_chart(levels) for levels in (sweep.levels, sweep.open_loop) if levels]
        if sweep
        else [],
        score_chart=score_chart(record),
        champion_charts=champion_charts(record),
    )


def _timeline(record: Record) -> Markup | None:
    ends = accumulate(stage.seconds for stage in record.stages)
    spans = []
    for stage, end in zip(record.stages, ends, strict=True):
        notes = (
            [format_seconds(stage.seconds)] + ["cached"] * stage.cached + ["unfinished"] * bool(stage.error)
        )
        spans.append(Span(f"{stage.name} ({', '.join(notes)})", end - stage.seconds, end))
    return span_chart("Seconds of each stage, end to end", spans) if spans else None


def latency_chart(levels: tuple[Level, ...]) -> Markup:
    lines = [
        Line(
            label, [(each.rate or each.batch_size or 0, y) for each in levels if (y := getattr(each, field))]
        )
        for label, field in _LINES.items()
    ]
    load = "requests a second" if levels[0].rate else "concurrent clients"
    return line_chart(
        "Latency against load", [line for line in lines if line.points], x_label=load, y_label="seconds"
    )


def score_chart(record: Record) -> Markup | None:
    if not (score := record.score) or not score.interval:
        return None
    span, floor = Span("family-friendly", *score.interval, score.score), friendly_floor(gates_of(record))
    return span_chart(
        "The score and its 95% interval", [span], include=(0, 1), mark=(f"floor {floor:g}", floor)
    )


def champion_charts(record: Record) -> list[Markup]:
    charts = []
    if (loss := record.loss) and loss.interval and loss.change is not None:
        span = Span(
            "change of the loss, in %", 100 * loss.interval[0], 100 * loss.interval[1], 100 * loss.change
        )
        limit = (f"limit {MAX_LOSS_RISE:.0%}", 100 * MAX_LOSS_RISE)
        charts.append(
            span_chart(f"The calibrated loss against {loss.champion}", [span], include=(0,), mark=limit)
        )
    comparison = record.score.comparison if record.score else None
    if not comparison or not comparison.interval:
        return charts
    span, set_margin = (
        Span("score difference", *comparison.interval, comparison.difference),
        gates_of(record).max_champion_deficit,
    )
    margin = comparison.margin if set_margin is None else set_margin
    mark = (f"margin {margin:g}", -margin) if margin < 1 else None
    charts.append(span_chart("The difference from the champion's score", [span], include=(0,), mark=mark))
    if preference := comparison.preference:
        span = Span("win rate", *preference.interval, preference.win_rate)
        charts.append(
            span_chart("The win rate against the champion", [span], include=(0, 1), mark=("even", 0.5))
        )
    return charts
