"""What tensors a source's weight files hold, read without fetching them."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from greenroom.errors import BadInputError
from greenroom.hub.source import Source
from greenroom.intake.files import is_pickle
from greenroom.intake.problems import Problems
from greenroom.jsonfiles import refuse_lfs_pointer
from greenroom.quantization.headers import LENGTH_BYTES, Header, parse_header

MAX_HEADER_BYTES = 25_000_000
MAX_TENSORS = 500_000
_PARALLEL_READS = 8


def read_headers(source: Source, shards: Sequence[str], problems: Problems) -> dict[str, Header]:
    """Those of the shards that are sound."""
    headers: dict[str, Header] = {}

    def read(shard: str) -> Header | BadInputError:
        try:
            return read_header(source, shard)
        except BadInputError as error:
            return BadInputError(str(error))  # Without its traceback, which holds the header.

    pool, count = ThreadPoolExecutor(_PARALLEL_READS), 0
    try:
        for shard, found in zip(shards, pool.map(read, shards), strict=True):
            if isinstance(found, BadInputError):
                problems.errors.append(found)
            elif (count := count + len(found)) > MAX_TENSORS:
                problems.add(f"It has more than the limit of {MAX_TENSORS:,} tensors. Is it one model?")
                break
            else:
                headers[shard] = found
    finally:
        pool.shutdown(cancel_futures=True)
    return headers


def read_header(source: Source, shard: str) -> Header:
    size, opening = source.files[shard].bytes, source.read(shard, 0, LENGTH_BYTES)
    refuse_lfs_pointer(opening, shard)
    if is_pickle(shard):
        from greenroom.intake.pickles import read_pickle_header  # Only pickles wait for torch to load.

        return read_pickle_header(source, shard, opening, MAX_HEADER_BYTES)
    read_on = partial(source.read, shard, LENGTH_BYTES)
    return parse_header(Path(shard), size, opening, read_on, MAX_HEADER_BYTES)
