"""Reaching the blocks from a command that runs no flow."""

import importlib
from collections.abc import Iterator
from contextlib import contextmanager

from greenroom.cli.hosting.connection import prefect_api


@contextmanager
def readable_blocks() -> Iterator[None]:
    with prefect_api():
        importlib.import_module("greenroom.blocks")
        yield
