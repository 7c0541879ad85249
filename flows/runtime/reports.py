"""What a run publishes as Prefect artifacts: its progress, the percentiles, the sweep and the verdict."""

import re
from collections.abc import Sequence
from uuid import UUID

from prefect.artifacts import Artifact, MarkdownArtifact, ProgressArtifact, TableArtifact
from prefect.client.orchestration import get_client
from prefect.client.schemas.actions import ArtifactUpdate
from prefect.client.schemas.filters import ArtifactFilter, ArtifactFilterKey

from greenroom.evaluation.verdict import measure_rows
from greenroom.storage.records.record import Record
from greenroom.storage.records.stages import STAGES


def start_progress(record: Record) -> None:
    _publish(ProgressArtifact(progress=0, key=_key(record, "progress"), description="Stages that have ended"))


def show_progress(record: Record) -> None:
    """Any run of a submission moves the one bar that its submit run started."""
    done = len(STAGES) if record.stage("verdict") else sum(stage.seconds > 0 for stage in record.stages)
    same_key = ArtifactFilter(key=ArtifactFilterKey(any_=[_key(record, "progress")]))
    with get_client(sync_client=True) as client:
        bars: list[UUID] = [bar.id for bar in client.read_artifacts(artifact_filter=same_key)]
        for bar in bars:
            client.update_artifact(bar, ArtifactUpdate(data=100 * done / len(STAGES)))


def show_stress(record: Record) -> None:
    if record.stress and record.stress.percentiles:
        rows = [{"percentile": int(p), "seconds": round(s, 3)} for p, s in record.stress.percentiles.items()]
        _publish(
            TableArtifact(table=rows, key=_key(record, "percentiles"), description="Stress check latency")
        )


def show_sweep(record: Record) -> None:
    if record.sweep:
        rows = [level.model_dump(exclude={"errors"}) for level in record.sweep.levels]
        _publish(TableArtifact(table=rows, key=_key(record, "sweep"), description="Load sweep"))


def show_verdict(record: Record) -> None:
    if record.decision:
        markdown = verdict_markdown(record)
        _publish(MarkdownArtifact(markdown=markdown, key=_key(record, "verdict"), description="Verdict"))


def verdict_markdown(record: Record) -> str:
    assert record.decision
    blocks = [f"# {_as_text(record.submission_id)}: {record.decision.verdict}"]
    if against := record.decision.against_champion:
        blocks.append(f"**{_as_text(against.headline.capitalize())}.** {_as_text(against.reason)}")
    gates = [(gate.gate, gate.outcome, gate.reason) for gate in record.decision.gates]
    blocks.append(_as_table([("gate", "outcome", "reason"), *gates]))
    for label, content, _ in measure_rows(record):
        heading = f"**{_as_text(label)}** " if label else ""
        body = _as_text(content) if isinstance(content, str) else f"\n\n{_as_table(content)}"
        blocks.append(heading + body)
    return "\n\n".join(blocks)


def _publish(artifact: Artifact) -> None:
    artifact.create(_sync=True)  # type: ignore[call-arg]


def _key(record: Record, what: str) -> str:
    return f"{record.service_name}-{what}"


def _as_table(rows: Sequence[Sequence[str]]) -> str:
    header, *body = (f"| {' | '.join(map(_as_text, row))} |" for row in rows)
    return "\n".join([header, "|---" * len(rows[0]) + "|", *body])


def _as_text(text: str) -> str:
    """A reason can quote a service's error, which must not become Markdown."""
    return re.sub(r"[\\`*_\[\]<>|&#!~]", r"\\\g<0>", " ".join(text.split()))
