"""A device gives what the CPU gives. Plain functions, because scripts/gpu runs them without pytest."""

import sys
import tempfile
from pathlib import Path

import torch

from greenroom.errors import BadInputError
from greenroom.quantization.damage import measure_damage
from greenroom.quantization.quantize import quantize_folder
from greenroom.system.devices import choose_device
from tests.quantization.models import CPU, QUANTIZING_PROFILES, file_bytes, make_family

CASES = [
    (family, profile) for family in ("llama", "gemma3_text", "mixtral") for profile in QUANTIZING_PROFILES
]


def check(device, family, profile, folder):
    source = make_family(folder / "source", family, dtype=torch.bfloat16)
    for name, where in (("cpu", CPU), ("first", device), ("second", device)):
        quantize_folder(source, folder / name, profile, where)

    assert file_bytes(folder / "first") == file_bytes(folder / "second"), "two runs differ"
    expected = measure_damage(source, folder / "cpu", CPU).kl
    for measured_on in (CPU, device):
        kl = measure_damage(source, folder / "first", measured_on).kl
        assert abs(kl / expected - 1) < (0.02 if profile == "s0" else 0.25), (kl, expected)


if __name__ == "__main__":
    try:
        chosen = choose_device(sys.argv[1])
    except BadInputError as error:
        sys.exit(f"error: {error}")
    for case in CASES:
        with tempfile.TemporaryDirectory() as scratch:
            check(chosen, *case, Path(scratch))
        print("passed:", chosen, *case)
