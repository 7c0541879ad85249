"""The champion: the submission now preferred."""

from greenroom.errors import BadInputError
from greenroom.registry.record import Record
from greenroom.registry.registry import Registry
from greenroom.registry.succession import Line, Promotion, change_line, read_line


def current_champion(registry: Registry) -> Record | None:
    line = read_line(registry)
    return registry.get(line[0].submission_id) if line else None


def previous_champion(registry: Registry) -> Record:
    """The one that a rollback would bring back."""
    return registry.get(_previous(read_line(registry)).submission_id)


def refuse_unless_shipped(record: Record, *, force: bool) -> None:
    if not force and not _has_shipped(record):
        verdict = f"the verdict {record.decision.verdict}" if record.decision else "no verdict"
        raise BadInputError(
            f"{record.submission_id} has {verdict}, and only one that ships becomes the champion. "
            "--force overrides that, and is recorded."
        )


def promote(registry: Registry, submission_id: str, *, by: str, why: str, force: bool = False) -> Record:
    record = registry.get(submission_id)
    refuse_unless_shipped(record, force=force)
    _refuse_unless_deployed(record)
    if (champion := current_champion(registry)) and champion.submission_id == record.submission_id:
        return record
    promotion = Promotion(submission_id=record.submission_id, by=by, why=why, forced=not _has_shipped(record))
    line = change_line(
        registry, lambda line: (promotion, *(p for p in line if p.submission_id != record.submission_id))
    )
    how = ", with --force" if promotion.forced else ""
    _log_change(registry, record.submission_id, line[1] if line[1:] else None, f"by {by}{how}: {why}")
    return record


def rollback(registry: Registry, *, by: str, why: str) -> Record:
    """The previous champion returns, and the present one leaves the line: a second rollback goes further back."""
    seen = read_line(registry)
    record = registry.get(_previous(seen).submission_id)
    _refuse_unless_deployed(record)

    def without_first(line: Line) -> Line:
        if line != seen:
            raise BadInputError(
                "Someone else has just changed the champion. Look again before you roll back."
            )
        return line[1:]

    change_line(registry, without_first)
    _log_change(registry, record.submission_id, seen[0], f"by {by}, in a rollback: {why}")
    return record


def _previous(line: Line) -> Promotion:
    if len(line) < 2:
        found = f"{line[0].submission_id} is the only champion so far" if line else "There is no champion"
        raise BadInputError(f"{found}, so there is none to roll back to. Use `greenroom promote ID`.")
    return line[1]


def _has_shipped(record: Record) -> bool:
    return bool(record.decision and record.decision.verdict == "ship")


def _refuse_unless_deployed(record: Record) -> None:
    if record.status != "deployed":
        raise BadInputError(f"{record.submission_id} is {record.status}, and a champion must be deployed.")


def _log_change(registry: Registry, champion: str, former: Promotion | None, cause: str) -> None:
    registry.log(champion, "INFO", f"Now the champion, {cause}")
    if former:
        registry.log(former.submission_id, "INFO", f"{champion} took over as the champion, {cause}")
