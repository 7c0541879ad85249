"""The quantizer at the sizes that a GPU is for. Needs only torch, transformers, numpy and safetensors.

Run it with scripts/gpu. It needs 40 GB in the folder that it works in.
"""

import argparse
import itertools
import shutil
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch

from benchmarks.checkpoints import Size, make_checkpoint, weight_bytes
from greenroom.quantization.chats import calibration_chats, calibration_tokens
from greenroom.quantization.quantize import quantize_folder
from greenroom.system.devices import choose_device

TWELVE_B = Size(hidden=5120, inner=14336, blocks=39, vocabulary=131072, head=128)
TWENTY_FOUR_B = Size(hidden=5120, inner=32768, blocks=40, vocabulary=131072, head=128)
SMALL = Size(hidden=64, inner=128, blocks=4, vocabulary=1024)
# What our calibration text comes to with a real tokenizer. The generated one cuts it much finer.
CALIBRATION_TOKENS = 14_500


def seconds_for(source, profile, device, chats=None):
    start = time.monotonic()
    quantize_folder(source, source.with_name("out"), profile, device, chats)
    seconds = time.monotonic() - start
    shutil.rmtree(source.with_name("out"))
    return seconds


def s0(size, device, work):
    source = make_checkpoint(work / "source", size, blocks_per_shard=8)
    for profile, target in (("s0", " (target for 12B on an H100: 10 s)"), ("fp8", "")):
        print(
            f"{profile} of {weight_bytes(source) / 1e9:.2f} GB: {seconds_for(source, profile, device):.1f} s{target}"
        )
    shutil.rmtree(source)


def q4(size, device, work):
    one, two = (make_checkpoint(work / f"blocks-{n}", replace(size, blocks=n), n) for n in (1, 2))
    totals = itertools.accumulate(map(len, calibration_tokens(one)))
    chats = calibration_chats()[: sum(total <= CALIBRATION_TOKENS for total in totals)]
    seconds_for(one, "q4", device, chats)  # Loads the libraries and kernels.
    first, both = (seconds_for(source, "q4", device, chats) for source in (one, two))
    whole = first + (both - first) * (size.blocks - 1)
    print(
        f"q4 of one block: {both - first:.2f} s; {size.blocks} blocks, extrapolated from that: {whole:.0f} s",
        end=" ",
    )
    print("(target for 24B on an H100: 283 s)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device")
    parser.add_argument("--small", action="store_true", help="toy sizes, to try the script itself")
    parser.add_argument("--folder", default="/dev/shm")
    arguments = parser.parse_args()
    chosen = choose_device(arguments.device)
    print(torch.cuda.get_device_name(chosen) if chosen.type == "cuda" else chosen)
    with tempfile.TemporaryDirectory(dir=arguments.folder) as scratch:
        s0(SMALL if arguments.small else TWELVE_B, chosen, Path(scratch))
        q4(SMALL if arguments.small else TWENTY_FOUR_B, chosen, Path(scratch))
    if chosen.type == "cuda":
        print(f"peak GPU memory: {torch.cuda.max_memory_allocated(chosen) / 1e9:.1f} GB")
