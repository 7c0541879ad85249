"""The damage of sound and of broken artifacts, between which each profile's default gate has to lie.

.venv/bin/python -m benchmarks.damage_gates [--model ID] [--coverage] [--data FILE]

With --coverage, how often the interval misses instead: each chat's damage is measured, and those chats then stand for
all chats, from which texts are drawn.
"""

import argparse
import shutil
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from benchmarks.real_models import SMOL_135M, download
from greenroom.checkpoints import families
from greenroom.evaluation.measures.damage import chats_in
from greenroom.formats.profiles import MAX_DAMAGE_CHATS, PROFILES, quantizing_profiles
from greenroom.quantization.chats import FEWEST_DAMAGE_CHATS, FIRST_LOOK_CHATS, DamageText
from greenroom.quantization.damage import kl_interval, measure_damage, run_meter
from greenroom.quantization.quantize import quantize_folder

CPU = torch.device("cpu")
DRAWS = 500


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


def show_damage(name, model, out, text):
    print(f"{name:34}{measure_damage(model, out, CPU, text)}", flush=True)


def show_coverage(name, model, out, text):
    print(f"{name:18}{coverage(run_meter(model, out, CPU, text, whole=True).by_chat())}", flush=True)


def coverage(by_chat):
    """The share of texts whose interval lies below the true damage, and above it. Of two looks, either may."""
    tokens, kl, *_ = np.array(by_chat).T
    truth, rng, found = kl.sum() / tokens.sum(), np.random.default_rng(0), []
    for looks in ((FEWEST_DAMAGE_CHATS,), (FIRST_LOOK_CHATS, MAX_DAMAGE_CHATS)):
        texts = rng.integers(len(kl), size=(DRAWS, looks[-1]))
        ends = (
            np.array([[kl_interval(kl[text[:n]], tokens[text[:n]]) for n in looks] for text in texts]) / truth
        )
        below, above = (ends[..., 1] < 1).any(axis=1).mean(), (ends[..., 0] > 1).any(axis=1).mean()
        usual = np.median(ends, axis=0).round(2).tolist()
        found.append(f"{looks} chats: {below:.1%} below, {above:.1%} above, usually {usual} times it")
    return "; ".join([f"KL {truth:.2g}", *found])


def main(model, work, text, show):
    for profile in quantizing_profiles():
        gate = PROFILES[profile].max_damage_kl
        quantize_folder(model, work / profile, profile, CPU)
        show(f"{profile} (gate {gate})", model, work / profile, text)
    if show is show_coverage:
        return
    # Not quantized, so these are the breaks' own damage, to which a profile adds its own.
    shutil.copy(model / "config.json", work)
    for name, spoil in BREAKS.items():
        save_file(spoil(load_file(model / "model.safetensors")), work / "model.safetensors")
        show(name, model, work, text)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=SMOL_135M)
    parser.add_argument("--coverage", action="store_true")
    parser.add_argument("--data")
    given = parser.parse_args()
    chosen = DamageText.from_data(chats_in(given.data)) if given.data else DamageText.built_in()
    with tempfile.TemporaryDirectory() as folder:
        main(download(given.model), Path(folder), chosen, show_coverage if given.coverage else show_damage)
