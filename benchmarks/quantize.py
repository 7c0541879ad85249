"""`greenroom quantize` beside llm-compressor: whole processes, on the same model, text and threads.

    python -m venv PEER && PEER/bin/pip install torch==2.13.0 llmcompressor auto-round
    .venv/bin/python -m benchmarks.quantize s0 s0-kl --peer PEER/bin/python
    .venv/bin/python -m benchmarks.quantize q4 q4-peer q4-peer-imatrix q4-kl --peer PEER/bin/python
    .venv/bin/python -m benchmarks.quantize memory

Needs Linux, 10 GB in /dev/shm, and ../shared/data/persona_chats.jsonl.
"""

import argparse
import json
import os
import shutil
import sys
import tempfile
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

import transformers

from benchmarks.checkpoints import Size, make_checkpoint, weight_bytes
from benchmarks.fidelity import persona_kl, share_less, weight_error
from benchmarks.processes import cost_of
from benchmarks.real_models import SMOL_135M, download
from greenroom.checkpoints.tensors import Checkpoint
from greenroom.quantization.chats import calibration_tokens
from greenroom.quantization.plan import choose_scheme

OURS = [sys.executable, "-m", "greenroom", "quantize", "--device", "cpu"]
PEER_RECIPES = {"q4-peer": "gptq"} | {
    f"q4-peer-{recipe}": recipe for recipe in ("imatrix", "awq", "autoround", "autoround-light")
}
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
    run_and_keep("q4", [*OURS, "--no-damage", "--profile", "q4"], bench)


def q4_by_peer(name: str, recipe: str, bench: Bench) -> None:
    (tokens := bench.work / "tokens.json").write_text(json.dumps(calibration_tokens(bench.model)))
    shapes = {key: tensor.shape for key, tensor in Checkpoint.whole(bench.model).tensors.items()}
    options = ["--tokens", tokens, "--group-size", choose_scheme(shapes, "q4").group_size]
    run_and_keep(name, [*bench.peer, recipe, *options], bench)


def run_and_keep(name: str, command: list, bench: Bench) -> None:
    """The cost stays beside the weights, so that one side can be measured again without the other."""
    cost = cost_of(*command, bench.model, out := bench.fresh(name))
    (out / "cost.json").write_text(json.dumps(asdict(cost)))
    print(f"{name:25}{cost}  {cost.cpu_seconds:.0f} s of CPU")


def q4_kl(bench: Bench) -> None:
    folders = [bench.work / "q4", *sorted(path.parent for path in bench.work.glob("q4-*/cost.json"))]
    seconds = [json.loads((folder / "cost.json").read_text())["cpu_seconds"] for folder in folders]
    kls = persona_kl(bench.model, *folders)
    print(f"{'q4':25}KL {kls[0].mean():.4f}  {seconds[0]:5.0f} s of CPU")
    for folder, theirs, their_seconds in zip(folders[1:], kls[1:], seconds[1:], strict=True):
        less = "{:.0%} less KL ({:.0%} to {:.0%})".format(*share_less(kls[0], theirs))
        print(
            f"{folder.name:25}KL {theirs.mean():.4f}  {their_seconds:5.0f} s of CPU  q4 has {less}, "
            f"less on {(kls[0] < theirs).sum()} of {len(theirs)} chats, "
            f"and is {their_seconds / seconds[0]:.1f} times as fast"
        )
    print("Target: less KL than the peer's best recipe, and 5 times as fast as that one")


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
    **{name: partial(q4_by_peer, name, recipe) for name, recipe in PEER_RECIPES.items()},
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
    parser.add_argument("--threads", help="for each side; all cores by default")
    arguments = parser.parse_args()
    if arguments.threads:
        os.environ["OMP_NUM_THREADS"] = arguments.threads
    if not arguments.peer and any(row.startswith(("s0", "q4-peer")) for row in arguments.rows):
        parser.error("these rows need --peer")
    folder = download(arguments.model)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as scratch:
        (work := arguments.keep or Path(scratch)).mkdir(exist_ok=True)
        for row in arguments.rows:
            ROWS[row](
                Bench(folder, [arguments.peer, Path(__file__).with_name("llm_compressor_peer.py")], work)
            )
