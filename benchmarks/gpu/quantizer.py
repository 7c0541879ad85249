"""The quantizer and the damage measure."""

import shutil
import time
from dataclasses import replace

import numpy as np
import torch

from benchmarks.checkpoints import Size, parameters
from benchmarks.gpu.bench import CPU, VOCABULARY
from benchmarks.gpu.table import Row, at_most
from greenroom.quantization.chats import calibration_tokens
from greenroom.quantization.damage import measure_damage
from greenroom.quantization.quantize import quantize_folder
from tests.quantization.models import file_bytes, make_family

TWELVE_B = Size(hidden=5120, inner=14336, blocks=39, vocabulary=131072, head=128)
TWENTY_FOUR_B = Size(hidden=5120, inner=32768, blocks=40, vocabulary=131072, head=128)
SMALL = Size(hidden=32, inner=32, blocks=4, vocabulary=VOCABULARY, head=16, context=16)
TARGET_SECONDS = {"s0": 10, "q4": 283}

_FAMILIES = ("llama", "gemma3_text", "mixtral")
# GPTQ's codes depend on how its sums were rounded, and a GPU calibrates in bfloat16.
_MOST_CHANGE_OF_WEIGHTS = {"s0": 0.02, "fp8": 0.02, "q4": 0.25}
# fp8 rounds activations, so the least difference can change a code.
_MOST_CHANGE_OF_MEASURE = {"s0": 0.02, "fp8": 0.1, "q4": 0.02}
# The bytes of a model in bfloat16 and of its quantized copy, with a margin.
_BYTES_OF_A_PARAMETER = {"s0": 3.3, "q4": 2.8}


def check(bench, profile):
    """Each figure is the worst of the families."""
    families = _FAMILIES[:1] if bench.is_small else _FAMILIES
    changed, of_weights, of_measure = np.max(
        [_compare(bench, family, profile) for family in families], axis=0
    )
    yield at_most("files that differ between two runs", changed, 0, ".0f")
    yield at_most("KL of the weights, against the CPU's", of_weights, _MOST_CHANGE_OF_WEIGHTS[profile], ".1%")
    yield at_most("damage measure, against the CPU's", of_measure, _MOST_CHANGE_OF_MEASURE[profile], ".1%")


def _compare(bench, family, profile):
    folder, context = bench.folder / family, SMALL.context if bench.is_small else 128
    source = make_family(folder / "source", family, dtype=torch.bfloat16, max_position_embeddings=context)
    for name, device in (("cpu", CPU), ("first", bench.device), ("second", bench.device)):
        quantize_folder(source, folder / name, profile, device)
    first, second = file_bytes(folder / "first"), file_bytes(folder / "second")
    expected, on_cpu, on_device = (
        measure_damage(source, folder / name, device).kl
        for name, device in (("cpu", CPU), ("first", CPU), ("first", bench.device))
    )
    changed = sum(first[name] != second[name] for name in first)
    return changed, abs(on_cpu / expected - 1), abs(on_device / on_cpu - 1)


def time_8_bits(bench):
    whole = SMALL if bench.is_small else TWELVE_B
    size = _that_fits(bench, whole, "s0")
    source, scale = bench.checkpoint("source", size), parameters(whole) / parameters(size)
    name = _name(whole) + ("" if size == whole else f", extrapolated from {size.blocks} blocks")
    # On a virtual machine, the first use of each page of memory is slow.
    first, second = (_seconds(bench, source, "s0") * scale for _ in range(2))
    yield _against_target(bench, "s0", f"`s0` of {name}, the faster of 2 runs", min(first, second))
    yield Row("the slower of them", f"{max(first, second):.1f} s")
    damage, seconds = bench.timed(lambda: measure_damage(source, bench.folder / "out", bench.device))
    yield bench.timing(f"damage measure of {name}, on {damage.chats} chats", f"{seconds * scale:.1f} s")
    yield bench.timing(f"`fp8` of {name}", f"{_seconds(bench, source, 'fp8') * scale:.1f} s")


def time_4_bits(bench):
    size = SMALL if bench.is_small else TWENTY_FOUR_B
    estimate, to_generate, tokens = _extrapolate(bench, size)
    what = f"{_name(size)}, on {tokens:,} tokens"
    has_room = _that_fits(bench, size, "q4") == size
    if has_room and time.monotonic() + 1.2 * (to_generate + estimate) < bench.deadline:
        yield Row(f"{what}, extrapolated from 1 and 3 blocks", f"{estimate:.1f} s")
        yield _against_target(bench, "q4", what, _seconds(bench, bench.checkpoint("whole", size), "q4"))
    else:
        yield _against_target(bench, "q4", f"{what}, extrapolated from 1 and 3 blocks", estimate)
        yield Row(what, f"too little {'time' if has_room else 'room'} is left", outcome="not run")


def _extrapolate(bench, size):
    """The seconds to quantize the whole model and to generate it, and the tokens of the calibration."""
    part = replace(size, blocks=3)
    one = bench.checkpoint("one", replace(size, blocks=1))
    three, to_generate = bench.timed(lambda: bench.checkpoint("three", part))
    # The first run loads the libraries and kernels.
    _, of_one, of_three = (_seconds(bench, source, "q4") for source in (one, one, three))
    tokens = sum(map(len, calibration_tokens(one)))
    for folder in bench.folder.iterdir():
        shutil.rmtree(folder)
    estimate = of_one + (of_three - of_one) / 2 * (size.blocks - 1)
    return estimate, to_generate * parameters(size) / parameters(part), tokens


def _seconds(bench, source, profile):
    shutil.rmtree(out := bench.folder / "out", ignore_errors=True)
    return bench.timed(lambda: quantize_folder(source, out, profile, bench.device))[1]


def _against_target(bench, profile, what, seconds):
    row, target = bench.timing(what, f"{seconds:.1f} s"), TARGET_SECONDS[profile]
    if not bench.has_targets:
        return row
    return row._replace(bound=f"{target} s", outcome="passed" if seconds <= target else "failed")


def _that_fits(bench, size, profile):
    """With as many of its blocks as the folder has room for."""
    while size.blocks > 1 and parameters(size) * _BYTES_OF_A_PARAMETER[profile] > bench.free_bytes:
        size = replace(size, blocks=size.blocks - 1)
    return size


def _name(size):
    return f"{parameters(size) / 1e9:.2g}B"
