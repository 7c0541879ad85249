"""The names that a submission goes by."""

import hashlib
import re

_SLUG_LENGTH = 29
_GROUP_LENGTH = 24

# KServe allows 52 characters for name and namespace together, and a profiler's name has a suffix.
_NAME_AND_NAMESPACE = 52
_LONGEST_SUFFIX = "-profiler"


def slug(repo_id: str) -> str:
    plain = re.sub(r"[^a-z0-9]", "-", repo_id.lower())
    if len(plain) <= _SLUG_LENGTH:
        return plain
    tail = f"_{int(_sha256(repo_id), 16) % 100_000}"
    return plain[: _SLUG_LENGTH - len(tail)] + tail


def submission_id(repo_id: str, version: int) -> str:
    return f"{slug(repo_id)}_v{version}"


def service_name(submission_id: str, namespace: str = "") -> str:
    """The id with `-` for `_`, mended if Kubernetes would refuse that."""
    name = submission_id.replace("_", "-")
    room = _NAME_AND_NAMESPACE - len(namespace) - len(_LONGEST_SUFFIX)
    if name[0].isalpha() and len(name) <= room:
        return name
    # A mended name ends in hexadecimal digits and a plain one in `vN`, so the two never meet.
    tail = f"-{_sha256(submission_id)[:8]}"
    lettered = name if name[0].isalpha() else f"m{name}"
    return lettered[: max(1, room - len(tail))] + tail


def model_group(repo_id: str) -> str:
    return repo_id[:_GROUP_LENGTH]


def model_size(parameters: int) -> str:
    millions = round(parameters / 1e6)
    return f"{millions}M" if millions < 1000 else f"{round(parameters / 1e9)}B"


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogateescape")).hexdigest()
