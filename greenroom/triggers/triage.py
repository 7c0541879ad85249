"""Whether a queued commit deserves a submission. Only the repo's listing is read."""

from contextlib import suppress
from dataclasses import dataclass

from greenroom.digests import key_of
from greenroom.errors import BadInputError, IncompleteRepoError
from greenroom.hub.repo import RepoSource
from greenroom.preflight.files import select_files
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
        try:
            used = {name: source.files[name] for name in select_files(source).all}
        except IncompleteRepoError as error:
            return Triage(why_not=f"It waits for the next commit: {error}")
        fingerprint = key_of(
            {name: file.sha256 or file.blob_id or commit.revision for name, file in used.items()}
        )
        if last_submitted and last_submitted.fingerprint == fingerprint:
            return Triage(why_not=f"It changes no file that we use since {last_submitted.submission_id}.")
        return Triage(fingerprint=fingerprint)
    return Triage()
