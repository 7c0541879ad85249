"""A model in a folder on this machine. Its symbolic links are followed."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO, Literal

from greenroom.errors import BadInputError, GreenroomError
from greenroom.hub.source import ADAPTER_CONFIG, CONFIG, MAX_FILES, Source, SourceFile

# Only the top level is used. Deeper files are listed to suggest a subfolder.
_LISTED_DEPTH = 2


class FolderSource(Source):
    kind: Literal["folder"] = "folder"

    @classmethod
    def list(cls, folder: str, subfolder: str | None) -> "FolderSource":
        root = Path(folder, subfolder or "")
        if not os.path.isdir(root):  # noqa: PTH112  pathlib's raises at a name that is too long
            raise BadInputError(
                f"There is no folder {root}. Give a folder that holds config.json and the weights."
            )
        files: dict[str, SourceFile] = {}
        for parent, folders, names in os.walk(root, followlinks=True):
            inside = Path(parent).relative_to(root)
            if len(files) + len(names) > MAX_FILES:
                raise BadInputError(
                    f"{root} has more than the limit of {MAX_FILES:,} files. Is it a model's folder?"
                )
            is_deepest = len(inside.parts) == _LISTED_DEPTH or CONFIG in names or ADAPTER_CONFIG in names
            folders[:] = [] if is_deepest else [name for name in folders if not name.startswith(".")]
            for name in names:
                if (path := Path(parent, name)).is_file():
                    files[(inside / name).as_posix()] = SourceFile(bytes=path.stat().st_size)
        return cls(location=folder, subfolder=subfolder, files=files)

    def local_path(self, name: str) -> Path:
        return Path(self.location, self.path_of(name))

    def read(self, name: str, start: int, length: int) -> bytes:
        with self._opened(name) as file:
            file.seek(start)
            return file.read(length)

    def _fetch(self, name: str, destination: Path) -> None:
        copy = destination / self.path_of(name)
        copy.parent.mkdir(parents=True, exist_ok=True)
        with self._opened(name) as original, copy.open("wb") as file:
            shutil.copyfileobj(original, file, 1 << 20)

    def _mismatch(self, name: str) -> GreenroomError:
        return GreenroomError(
            f"{self.local_path(name)} changed during the run. Submit it again once it is saved."
        )

    @contextmanager
    def _opened(self, name: str) -> Iterator[BinaryIO]:
        try:
            file = self.local_path(name).open("rb")
        except OSError as error:
            raise BadInputError(f"Cannot read {self.local_path(name)}: {error.strerror}.") from None
        with file:
            yield file
