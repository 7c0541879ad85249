"""The target that settings describe."""

from greenroom.home import home
from greenroom.settings import Settings
from greenroom.targets.base import Target
from greenroom.targets.local import LocalTarget


def open_target(settings: Settings) -> Target:
    return LocalTarget(settings.target, home())
