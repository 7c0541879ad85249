"""Whether a queued commit deserves a submission. No weights and no headers are read."""

from contextlib import suppress
from dataclasses import dataclass

from greenroom.digests import key_of
from greenroom.errors import BadInputError, IncompleteRepoError
from greenroom.hub.repo import RepoSource
from greenroom.intake.original import find_original
from greenroom.intake.problems import Problems
from greenroom.triggers.queue import Commit
from greenroom.triggers.watches import Watch


@dataclass(frozen=True)
class Triage:
    fingerprint: str | None = None
    why_not: str | None = None


def triage(commit: Commit, watch: Watch, last_submitted: Commit | None) -> Triage:
    # A repo that is whole but cannot be used gets a submission, so that its record tells why.
    with suppress(BadInputError):
        source = RepoSource.pin(commit.repo, commit.revision, watch.template.subfolder)
        problems = Problems()
        original = find_original(source, problems)
        if gaps := [str(error) for error in problems.errors if isinstance(error, IncompleteRepoError)]:
            return Triage(why_not=f"It waits for the next commit: {' '.join(gaps)}")
        problems.raise_any(commit.repo)
        fingerprint = key_of(
            {
                name: file.sha256 or file.blob_id or original.source_of(name).commit
                for name, file in original.inputs.items()
            }
        )
        if last_submitted and last_submitted.fingerprint == fingerprint:
            return Triage(why_not=f"It changes no file that we use since {last_submitted.submission_id}.")
        return Triage(fingerprint=fingerprint)
    return Triage()
