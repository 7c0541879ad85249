"""Only a submission that ships enters battles or blends, unless a person forces it."""

from greenroom.errors import BadInputError
from greenroom.registry.record import Record
from greenroom.registry.registry import Registry


def refusal_to_admit(record: Record, override: str = "--force") -> str:
    verdict = f"the verdict {record.verdict}" if record.verdict else "no verdict"
    return (
        f"{record.submission_id} has {verdict}, and only one that ships enters battles or blends. "
        f"{override} overrides that, and is recorded."
    )


def check_admitted(record: Record, *, force: bool) -> None:
    if not record.is_admitted and not force:
        raise BadInputError(refusal_to_admit(record))


def admit_by_force(registry: Registry, submission_id: str, *, by: str) -> None:
    if not registry.get(submission_id).is_admitted:
        registry.set(submission_id, forced_by=by)
        registry.log(submission_id, "WARNING", f"Let into battles and blends by {by}, with --force")
