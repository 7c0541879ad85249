"""Weights that torch.save wrote. They are only ever read with `weights_only`, which runs no code."""

import io
import pickle
import zipfile
from pathlib import Path
from typing import IO, Any

import torch

from greenroom.checkpoints.headers import StoredTensor
from greenroom.checkpoints.tensors import DTYPES
from greenroom.errors import BadInputError, GreenroomError
from greenroom.models.hub.source import Source

_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
_ZIP_OPENING = b"PK\x03\x04"


def load_pickle(path: Path) -> dict[str, torch.Tensor]:
    """Mapped into memory, but for the format of before PyTorch 1.6, which is read whole."""
    with path.open("rb") as file:
        is_zip = file.read(len(_ZIP_OPENING)) == _ZIP_OPENING
    return _load(path, path.name, mmap=is_zip)


def read_pickle_header(source: Source, name: str, opening: bytes, limit: int) -> dict[str, StoredTensor]:
    """From the pickle alone, which describes the tensors and holds none of their values."""
    size = source.files[name].bytes
    file: IO[bytes] = io.BufferedReader(_RangedFile(source, name, limit), buffer_size=4096)
    if is_zip := opening.startswith(_ZIP_OPENING):
        file = _without_values(file, name, limit)
    with torch.serialization.skip_data():  # Their memory is reserved, and never touched.
        tensors = _load(file, name, mmap=False)
    storages = {t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in tensors.values()}
    # In the old format the values follow the pickle, each storage's after its length.
    if (0 if is_zip else file.tell() + 8 * len(storages)) + sum(storages.values()) > size:
        raise _cut_off(name)
    header, places = {}, dict[object, int]()
    for key, tensor in tensors.items():
        if tensor.dtype not in _DTYPE_NAMES or tensor.layout != torch.strided or tensor.nbytes > size:
            raise BadInputError(f"{key:.200} in {name} is not a plain tensor. Save the model as safetensors.")
        place = places.setdefault((tensor.data_ptr(), tensor.shape, tensor.stride()), len(places))
        header[key] = StoredTensor(key, _DTYPE_NAMES[tensor.dtype], tuple(tensor.shape), Path(name), place)
    return header


def _load(file: Path | IO[bytes], name: str, *, mmap: bool) -> dict[str, torch.Tensor]:
    try:
        loaded = torch.load(file, map_location="cpu", weights_only=True, mmap=mmap)
    except GreenroomError:
        raise
    except pickle.UnpicklingError:
        raise BadInputError(
            f"{name} holds more than tensors, and reading it could run code. Save the model as safetensors."
        ) from None
    except Exception:  # torch raises a dozen kinds for a file that is not its own.
        raise _cut_off(name) from None
    items = loaded.items() if isinstance(loaded, dict) else ()
    tensors = {key: v.detach() for key, v in items if isinstance(key, str) and isinstance(v, torch.Tensor)}
    if not tensors:
        raise BadInputError(f"{name} is not a state dict of tensors. Save it with save_pretrained().")
    return tensors


def _without_values(file: IO[bytes], name: str, limit: int) -> IO[bytes]:
    """An archive that has only the pickle."""
    try:
        with zipfile.ZipFile(file) as archive:
            entries = archive.infolist()
            described = next(entry for entry in entries if entry.filename.endswith("/data.pkl"))
            if any(entry.compress_type != zipfile.ZIP_STORED for entry in entries):
                raise BadInputError(f"{name} was compressed after torch.save. Upload it as it was saved.")
            if described.file_size > limit:
                raise _over_limit(name, limit)
            text = archive.read(described)
    except (zipfile.BadZipFile, StopIteration, ValueError, EOFError, RuntimeError):
        raise _cut_off(name) from None
    copy = io.BytesIO()
    with zipfile.ZipFile(copy, "w") as archive:
        archive.writestr("archive/data.pkl", text)
        archive.writestr("archive/version", "3\n")
    copy.seek(0)
    return copy


class _RangedFile(io.RawIOBase):
    """A source's file, of which no more than `limit` bytes are read."""

    def __init__(self, source: Source, name: str, limit: int) -> None:
        self._source, self._name, self._limit = source, name, limit
        self._position = self._bytes_read = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._source.files[self._name].bytes)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        if self._bytes_read + len(buffer) > self._limit:
            raise _over_limit(self._name, self._limit)
        data = self._source.read(self._name, self._position, len(buffer))
        buffer[: len(data)] = data
        self._position += len(data)
        self._bytes_read += len(data)
        return len(data)


def _cut_off(name: str) -> BadInputError:
    return BadInputError(f"{name} is cut off, or was not written by torch.save. Upload it again.")


def _over_limit(name: str, limit: int) -> BadInputError:
    return BadInputError(
        f"The header of {name} is over the limit of {limit:,} bytes. Save it as safetensors."
    )
