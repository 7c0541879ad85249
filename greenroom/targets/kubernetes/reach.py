"""Whether a pod can reach what it is told to use: Prefect, the store and folders. And whether we can reach it."""

import ipaddress
import os
from contextlib import suppress
from pathlib import PurePosixPath
from urllib.parse import urlsplit

from greenroom.errors import BadInputError
from greenroom.packaging.spec import JobSpec
from greenroom.schema import refusal
from greenroom.serving.spec import ServiceSpec
from greenroom.settings.target import TargetSettings
from greenroom.submission.location import is_folder


def prefect_api_url(settings: TargetSettings) -> str:
    """Empty where no flow is running, as in `greenroom check`."""
    url = os.environ.get("PREFECT_API_URL", "")
    if not settings.prefect_api_url and _is_loopback(url):
        raise BadInputError(
            f"A Job cannot reach Prefect at {url}. Set target.prefect_api_url to this server's address as pods "
            "see it, or PREFECT_API_URL to a server in the cluster."
        )
    return settings.prefect_api_url or url


def check_reach(settings: TargetSettings, job: JobSpec, spec: ServiceSpec) -> None:
    problems = []
    if not spec.model_path.startswith("s3://"):
        problems.append("its pods cannot read a store that is a folder. Set store.type to s3.")
    sources = [selection.source.location for selection in job.recipe.selections]
    for location in filter(is_folder, (*sources, spec.reward_model)):
        if not any(map(PurePosixPath(location).is_relative_to, settings.volume_claims)):
            problems.append(
                f"its pods cannot read the folder {location}. Push it to the Hub, or set target.volume_claims."
            )
    # Without Prefect no flow is running, and a mere check needs no key.
    if os.environ.get("PREFECT_API_URL") and (missing := missing_key(settings)):
        problems.append(missing)
    if problems:
        raise refusal("The Kubernetes target", problems)


def missing_key(settings: TargetSettings) -> str | None:
    if os.environ.get("GREENROOM_API_KEY", "").strip():
        return None
    return (
        f"its services need a key. Add GREENROOM_API_KEY to the Secret {settings.tokens_secret}, and restart the "
        "gateway. Make one with: openssl rand -hex 24"
    )


def _is_loopback(url: str) -> bool:
    host = urlsplit(url).hostname or ""
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host == "localhost"
