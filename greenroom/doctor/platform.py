"""The checks that settings call for."""

from collections.abc import Iterator

from greenroom.doctor.check import Check
from greenroom.doctor.hub import check_hub
from greenroom.doctor.storage import check_store
from greenroom.settings import Settings
from greenroom.targets.gpu_box import describe_vllm


def platform_checks(settings: Settings, needs: str) -> Iterator[Check]:
    """`needs` is the check that found the settings."""
    yield Check("hub", lambda: check_hub(settings.hub), needs)
    yield Check("store", lambda: check_store(settings), needs)
    if settings.target.type == "kubernetes":
        from greenroom.doctor import cluster

        yield from cluster.checks(settings)
    elif settings.target.engine == "vllm":
        yield Check("vllm", lambda: describe_vllm(settings.target), needs)
