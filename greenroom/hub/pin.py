"""From a location to a source."""

from greenroom.hub.folder import FolderSource
from greenroom.hub.repo import RepoSource
from greenroom.submission.location import is_folder

AnySource = RepoSource | FolderSource


def pin(location: str, revision: str | None = None, subfolder: str | None = None) -> AnySource:
    if is_folder(location):
        return FolderSource.list(location, subfolder)
    return RepoSource.pin(location, revision, subfolder)
