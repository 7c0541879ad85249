"""The damage of sound and of broken artifacts, between which each profile's default gate has to lie.

.venv/bin/python -m benchmarks.damage_gates [--model ID]
"""

import argparse
import shutil
import tempfile
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from benchmarks.real_models import SMOL_135M, download
from greenroom.checkpoints import families
from greenroom.formats.profiles import PROFILES, quantizing_profiles
from greenroom.quantization.damage import measure_damage
from greenroom.quantization.quantize import quantize_folder

CPU = torch.device("cpu")


def wrong_axis(tensors):
    return {name: t.T.contiguous() if name.endswith("o_proj.weight") else t for name, t in tensors.items()}


def swap_blocks(count, tensors):
    """So many blocks before the middle trade places with as many after it. A model minds that least there."""
    middle = len(set(map(families.block_of, tensors)) - {None}) // 2
    places = {n: n + count for n in range(middle - count, middle)}
    places |= {after: before for before, after in places.items()}

    def moved(name):
        block = families.block_of(name)
        return name.replace(f".{block}.", f".{places.get(block, block)}.")

    return {moved(name): tensor for name, tensor in tensors.items()}


BREAKS = {
    "o_proj on the wrong axis": wrong_axis,
    "two shards of 3 blocks swapped": partial(swap_blocks, 3),
    "two neighbouring blocks swapped": partial(swap_blocks, 1),
}


def show(name, model, out):
    damage = measure_damage(model, out, CPU)
    print(f"{name:34}KL {damage.kl:.4f}  top-1 agreement {damage.top1_agreement:.1%}", flush=True)


def main(model, work):
    for profile in quantizing_profiles():
        gate = PROFILES[profile].max_damage_kl
        quantize_folder(model, work / profile, profile, CPU)
        show(f"{profile} (gate {gate})", model, work / profile)
    # Not quantized, so these are the breaks' own damage, to which a profile adds its own.
    shutil.copy(model / "config.json", work)
    for name, spoil in BREAKS.items():
        save_file(spoil(load_file(model / "model.safetensors")), work / "model.safetensors")
        show(name, model, work)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL_135M)
    with tempfile.TemporaryDirectory() as folder:
        main(download(parser.parse_args().model), Path(folder))
