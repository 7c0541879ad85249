"""`greenroom quantize` beside llm-compressor: whole processes, on the same model, text and threads.

    python -m venv PEER && PEER/bin/pip install torch==2.13.0 llmcompressor
    .venv/bin/python -m benchmarks.quantize s0 s0-kl --peer PEER/bin/python
    .venv/bin/python -m benchmarks.quantize q4 q4-peer q4-peer-imatrix q4-kl --peer PEER/bin/python
    .venv/bin/python -m benchmarks.quantize memory

Needs Linux, 10 GB in /dev/shm, and ../shared/data/persona_chats.jsonl.
"""

import argparse
import json
import shutil
import sys
import tempfile
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import transformers

from benchmarks.checkpoints import Size, make_checkpoint, weight_bytes
from benchmarks.fidelity import persona_kl, weight_error
from benchmarks.processes import cost_of
from benchmarks.real_models import SMOL_135M, download
from greenroom.checkpoints.tensors import Checkpoint
from greenroom.quantization.chats import calibration_tokens
from greenroom.quantization.plan import choose_scheme

OURS = [sys.executable, "-m", "greenroom", "quantize", "--device", "cpu"]
FOUR_GB = Size(hidden=2048, inner=8192, blocks=31, vocabulary=32000)


@dataclass(frozen=True)
class Bench:
    model: Path
    peer: list[str | Path]
    work: Path

    def fresh(self, name: str) -> Path:
        shutil.rmtree(self.work / name, ignore_errors=True)
        return self.work / name


def s0(bench: Bench) -> None:
    source = make_checkpoint(bench.fresh("source"), FOUR_GB, blocks_per_shard=4)
    print(f"s0 of a generated checkpoint of {weight_bytes(source) / 1e9:.2f} GB")
    commands = {
        "cp -r": ["cp", "-r"],
        "greenroom": [*OURS, "--no-damage"],
        "llm-compressor": [*bench.peer, "s0"],
    }
    # A virtual machine is slow to touch memory for the first time, which the first command would pay for.
    cost_of("cp", "-r", source, bench.fresh("out"))
    seconds = []
    for name, command in commands.items():
        cost = cost_of(*command, source, out := bench.fresh("out"))
        error = "" if name == "cp -r" else f"  weight error {weight_error(source, out):.5f}"
        print(f"  {name:16}{cost}{error}")
        seconds.append(cost.seconds)
    copy, ours, theirs = seconds
    print(f"  {theirs / ours:.1f} times as fast (target 5), and {ours / copy:.1f} times as long as copying")
    shutil.rmtree(source)
    shutil.rmtree(out)


def s0_kl(bench: Bench) -> None:
    cost_of(*OURS, "--no-damage", bench.model, ours := bench.fresh("s0"))
    cost_of(*bench.peer, "s0", bench.model, theirs := bench.fresh("s0-peer"))
    kls = persona_kl(bench.model, ours, theirs).mean(dim=1)
    print("KL of s0: greenroom {:.5f}, llm-compressor {:.5f} (target: no more)".format(*kls))


def q4(bench: Bench) -> None:
    print(f"{'q4':20}{cost_of(*OURS, '--no-damage', '--profile', 'q4', bench.model, bench.fresh('q4'))}")


def q4_by_peer(name: str, observer: str, bench: Bench) -> None:
    sequences = calibration_tokens(bench.model)
    (tokens := bench.work / "tokens.json").write_text(json.dumps(sequences))
    shapes = {key: tensor.shape for key, tensor in Checkpoint.whole(bench.model).tensors.items()}
    group_size = choose_scheme(shapes, "q4").group_size
    options = ["--tokens", tokens, "--group-size", group_size, "--observer", observer]
    cost = cost_of(*bench.peer, "q4", bench.model, bench.fresh(name), *options)
    print(
        f"{name:20}{cost}  groups of {group_size}, {sum(map(len, sequences)):,} tokens (target: 3 times ours)"
    )


def q4_kl(bench: Bench) -> None:
    peers = sorted(bench.work.glob("q4-peer*"))
    ours, *others = persona_kl(bench.model, bench.work / "q4", *peers)
    print(f"KL of {'q4':20}{ours.mean():.4f}")
    for peer, theirs in zip(peers, others, strict=True):
        gain, wins = 1 - ours.mean() / theirs.mean(), f"{(ours < theirs).sum()} of {len(ours)} chats"
        print(
            f"KL of {peer.name:20}{theirs.mean():.4f}  ours is {gain:.1%} less (target 10%), and less on {wins}"
        )


def memory(bench: Bench) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(bench.model)
    size = Size(hidden=576, inner=1536, blocks=3, vocabulary=len(tokenizer))
    for blocks in (size.blocks, 10 * size.blocks):
        source = make_checkpoint(bench.fresh("source"), replace(size, blocks=blocks), blocks, tokenizer)
        for profile in ("s0", "q4"):
            cost = cost_of(*OURS, "--profile", profile, source, bench.fresh("out"))
            print(f"{profile} and damage, {blocks:2} blocks, {weight_bytes(source) / 1e6:.0f} MB: {cost}")


ROWS = {
    "s0": s0,
    "s0-kl": s0_kl,
    "q4": q4,
    # Its default way of picking scales is its fastest, and its search that weighs activations its most exact.
    "q4-peer": partial(q4_by_peer, "q4-peer", "memoryless_minmax"),
    "q4-peer-imatrix": partial(q4_by_peer, "q4-peer-imatrix", "imatrix_mse"),
    "q4-kl": q4_kl,
    "memory": memory,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("rows", nargs="+", choices=ROWS)
    parser.add_argument("--peer", help="the python of an environment that has llmcompressor")
    parser.add_argument("--model", default=SMOL_135M)
    parser.add_argument("--keep", type=Path, help="work in this folder and leave it, so q4-kl can run later")
    arguments = parser.parse_args()
    if not arguments.peer and any(row.startswith(("s0", "q4-peer")) for row in arguments.rows):
        parser.error("these rows need --peer")
    folder = download(arguments.model)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as scratch:
        (work := arguments.keep or Path(scratch)).mkdir(exist_ok=True)
        for row in arguments.rows:
            ROWS[row](
                Bench(folder, [arguments.peer, Path(__file__).with_name("llm_compressor_peer.py")], work)
            )
