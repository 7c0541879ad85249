"""boto3's errors, sorted into bad settings and outages, and put in words."""

from collections.abc import Iterator
from contextlib import contextmanager

from botocore import exceptions as boto

from greenroom.errors import BadInputError, GreenroomError, TransientError
from greenroom.settings.store import StoreSettings

# A HEAD's reply has no body, so its code is its status.
_ABSENT = ("404", "NoSuchKey", "NoSuchBucket", "NoSuchUpload")
_WRONG_KEYS = ("InvalidAccessKeyId", "SignatureDoesNotMatch", "InvalidToken", "InvalidClientTokenId")
_WRONG_REGION = (
    "301",
    "PermanentRedirect",
    "AuthorizationHeaderMalformed",
    "IllegalLocationConstraintException",
)
_EXPIRED = ("ExpiredToken", "TokenRefreshRequired")
# Damage on the way, or someone else's change to what we were working on.
_PASSING = (
    "BadDigest",
    "IncompleteBody",
    "RequestTimeout",
    "InvalidPart",
    "OperationAborted",
    "PreconditionFailed",
)


class AbsentError(TransientError):
    """No such bucket, object or upload. Where that is no normal answer, it was deleted under our hands."""


class ExpiredError(TransientError):
    """The credentials have run out. A new client may have fresh ones."""


class DeniedError(GreenroomError):
    pass


@contextmanager
def explaining_s3_errors(settings: StoreSettings, action: str) -> Iterator[None]:
    """`action` follows "Cannot", as in "read s3://bucket/key"."""
    try:
        yield
    except boto.ClientError as error:
        code = error.response.get("Error", {}).get("Code", "")
        reply = error.response.get("ResponseMetadata", {})
        pause = reply.get("HTTPHeaders", {}).get("retry-after", "")
        retry_after = float(pause) if pause.isdecimal() else None
        raise refusal(settings, action, code, reply.get("HTTPStatusCode", 0), retry_after) from error
    except (boto.NoCredentialsError, boto.PartialCredentialsError) as error:
        raise BadInputError(
            f"Cannot {action}: no credentials were found. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
            "give this machine or pod a role, or name a block in store.credentials."
        ) from error
    except boto.SSLError as error:
        raise GreenroomError(
            f"Cannot {action}: {error}. Check http or https in store.endpoint_url, or set AWS_CA_BUNDLE."
        ) from error
    except (boto.ConnectionError, boto.HTTPClientError, boto.IncompleteReadError) as error:
        raise TransientError(
            f"Cannot {action}: the connection to {_server(settings)} failed ({type(error).__name__}). "
            "Check the network and store.endpoint_url."
        ) from error
    except boto.BotoCoreError as error:
        raise GreenroomError(f"Cannot {action}: {error}. Check {_keys(settings)}.") from error


def refusal(
    settings: StoreSettings, action: str, code: str, status: int = 0, retry_after: float | None = None
) -> GreenroomError:
    what = f"Cannot {action}: {_server(settings)} answered {code or status}."
    if code in _ABSENT:
        return AbsentError(f"{what} Check store.endpoint_url, and that nothing else deletes there.")
    if code in _EXPIRED:
        return ExpiredError(f"{what} Renew {_keys(settings)}.")
    if code in _WRONG_KEYS:
        return DeniedError(f"{what} Check {_keys(settings)}.")
    if code in _WRONG_REGION:
        return BadInputError(f"{what} Set store.region to the bucket's region.")
    if code == "RequestTimeTooSkewed":
        return GreenroomError(f"{what} Set this machine's clock.")
    if status == 403 or code == "AccessDenied":
        return DeniedError(
            f"{what} Check {_keys(settings)}, and that they may list, read, write and delete there."
        )
    if code in (*_PASSING, "InternalError", "SlowDown") or status in (408, 429, 500, 502, 503, 504):
        return TransientError(f"{what} Try again later.", retry_after)
    return GreenroomError(f"{what} Check that store.endpoint_url is an S3 server, and that it has room.")


def _server(settings: StoreSettings) -> str:
    return settings.endpoint_url or "AWS"


def _keys(settings: StoreSettings) -> str:
    return (
        f"the keys in the block {settings.credentials}" if settings.credentials else "the AWS_* credentials"
    )
