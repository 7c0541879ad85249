"""The Hub client's errors, sorted into bad input and outages, and put in words."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

import httpx2
from huggingface_hub import errors as hub

from greenroom.errors import BadInputError, GreenroomError, TransientError

_ACCESS = "set HF_TOKEN to a token that may read it"


@contextmanager
def explaining_hub_errors(repo: str, revision: str | None = None, file: str | None = None) -> Iterator[None]:
    try:
        yield
    except (
        httpx2.HTTPError,
        hub.EntryNotFoundError,
        hub.OfflineModeIsEnabled,
        hub.XetDownloadError,
    ) as error:
        # The Xet client tells a full disk only in words.
        if os.strerror(errno.ENOSPC) in str(error):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from error
        raise _explained(error, repo, revision, file) from error
    except hub.HFValidationError as error:
        raise BadInputError(f"{repo!r} is not a Hub id: {error}") from error


def _explained(error: BaseException, repo: str, revision: str | None, file: str | None) -> GreenroomError:
    # An outage during a download arrives as "not in the local cache", with the truth as its cause.
    if isinstance(error, hub.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    what = f"{file} of {repo}" if file else repo
    match error:
        case hub.GatedRepoError():
            return BadInputError(f"{repo} is gated. Accept its terms on the Hub, and {_ACCESS}.")
        case hub.RepositoryNotFoundError():
            return BadInputError(
                f"The Hub has no model {repo}. Check the spelling; if it is private, {_ACCESS}."
            )
        case hub.RevisionNotFoundError():
            return BadInputError(f"{repo} has no branch, tag or commit {revision!r}. Check the revision.")
        case hub.OfflineModeIsEnabled():
            return BadInputError(
                f"Cannot ask the Hub for {what}: HF_HUB_OFFLINE is set. Unset it, or use a folder."
            )
        case hub.HfHubHTTPError(response=response) if response.status_code in (408, 429, 500, 502, 503, 504):
            return TransientError(
                f"The Hub answered {response.status_code} for {what}. Try again later.",
                retry_after=_seconds(response.headers.get("Retry-After", "")),
            )
        case hub.HfHubHTTPError(response=response):
            return BadInputError(
                f"The Hub answered {response.status_code} for {what}. "
                f"Check the spelling; if it is private or gated, {_ACCESS}."
            )
        case httpx2.RemoteProtocolError() if file:
            return TransientError(f"{what} arrived cut off ({error}). Try again later.")
    return TransientError(
        f"Could not get {what} from the Hub ({type(error).__name__}: {error}). Check the network and HF_ENDPOINT."
    )


def _seconds(retry_after: str) -> float | None:
    if retry_after.isdecimal():
        return float(retry_after)
    with suppress(ValueError, TypeError):
        return max(0.0, (parsedate_to_datetime(retry_after) - datetime.now(UTC)).total_seconds())
    return None
