"""What every part is given: the device, a folder, a clock, and generated models of real sizes."""

import functools
import platform
import shutil
import time
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers

from benchmarks.checkpoints import make_checkpoint
from benchmarks.gpu.table import Row
from greenroom.quantization.chats import calibration_chats
from greenroom.system.devices import describe_device
from tests.support.tiny_models import make_tokenizer

CPU = torch.device("cpu")
# With so many tokens, our texts come to about as many as with a real model's tokenizer.
VOCABULARY = 4096


@dataclass(frozen=True)
class Bench:
    device: torch.device
    # Empty at first, and deleted after the part.
    folder: Path
    is_small: bool
    # By time.monotonic().
    deadline: float

    @property
    def free_bytes(self):
        return shutil.disk_usage(self.folder).free

    @property
    def has_targets(self):
        """They are for an H100. An H200 has the same processor."""
        return not self.is_small and any(name in describe_device(self.device) for name in ("H100", "H200"))

    def timed(self, work):
        """Its result and its seconds. A GPU goes on after a call has returned, so it is waited for."""
        is_cuda = self.device.type == "cuda"
        if is_cuda:
            torch.cuda.synchronize(self.device)
            torch.cuda.reset_peak_memory_stats(self.device)
        began = time.perf_counter()
        result = work()
        if is_cuda:
            torch.cuda.synchronize(self.device)
        return result, time.perf_counter() - began

    def timing(self, what, found):
        """With the most memory that the work which was timed last has held."""
        if self.device.type == "cuda":
            found += f", in {torch.cuda.max_memory_allocated(self.device) / 1e9:.1f} GB"
        return Row(what, found)

    def checkpoint(self, name, size):
        with self.device:  # One core would take minutes to draw the numbers.
            return make_checkpoint(self.folder / name, size, blocks_per_shard=4, tokenizer=tokenizer())


@functools.cache
def tokenizer():
    texts = [turn["content"] for chat in calibration_chats() for turn in chat]
    return make_tokenizer().train_new_from_iterator(texts, VOCABULARY, show_progress=False)


def describe(bench):
    yield Row("device", f"{describe_device(bench.device)}, and {torch.get_num_threads()} threads of the CPU")
    versions = f"Python {platform.python_version()}, torch {torch.__version__}"
    yield Row("software", f"{versions}, transformers {transformers.__version__}")
    yield Row("folder", f"{bench.folder.parent}, with {bench.free_bytes / 1e9:.0f} GB free")
