"""The API server's refusals, in words."""

import json
from contextlib import suppress

from greenroom.errors import BadInputError, GreenroomError, TransientError


class ClusterOutageError(TransientError):
    """The API server itself is out of reach. What runs on the cluster may be well."""


class AbsentError(GreenroomError):
    pass


class ConflictError(GreenroomError):
    pass


class ForbiddenError(GreenroomError):
    pass


def refusal_of(status: int, body: bytes, action: str) -> GreenroomError:
    said = body.decode(errors="replace")
    with suppress(ValueError, KeyError, TypeError):
        said = json.loads(said)["message"]
    text = f"Kubernetes would not {action}: {said.strip().rstrip('.'):.1000}."
    match status:
        case 401:
            return ClusterOutageError(
                f"Kubernetes does not accept our credentials, even read anew, to {action}. "
                "Renew those in KUBECONFIG, or in the block that target.credentials names."
            )
        case 403:
            return ForbiddenError(f"{text} `greenroom doctor` lists the permissions that are missing.")
        case 404:
            return AbsentError(text)
        case 409:
            return ConflictError(text)
        case 400 | 413 | 422:
            return BadInputError(f"{text} Check the target's settings.")
    return ClusterOutageError(text) if status == 429 or status >= 500 else GreenroomError(text)
