"""`greenroom quantize` beside llm-compressor: whole processes, on the same model, text and threads.

    python -m venv PEER && PEER/bin/pip install torch==2.13.0 llmcompressor
    .venv/bin/python -m benchmarks.quantize s0 --peer PEER/bin/python
    .venv/bin/python -m benchmarks.quantize q4 --peer PEER/bin/python --model HuggingFaceTB/SmolLM2-360M-Instruct
    .venv/bin/python -m benchmarks.quantize memory

Needs Linux, 10 GB in /dev/shm, and ../shared/data/persona_chats.jsonl.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import transformers
from huggingface_hub import snapshot_download

from benchmarks.checkpoints import Size, make_checkpoint, weight_bytes
from greenroom.quantization import codes, families
from greenroom.quantization.chats import calibration_tokens, tokenize
from greenroom.quantization.checkpoint import Checkpoint
from greenroom.quantization.schemes import scheme_in
from tests.support.requirements import shared_data

CPU = torch.device("cpu")
OURS = [sys.executable, "-m", "greenroom", "quantize", "--device", "cpu"]
PEER = Path(__file__).with_name("llm_compressor_peer.py")
FOUR_GB = Size(hidden=2048, inner=8192, blocks=31, vocabulary=32000)
KL_CHATS, KL_TOKENS = 16, 384
# A process starts from its parent's peak memory, so a small one stands between us and what is measured.
LAUNCHER = """
import resource, subprocess, sys, time
start = time.monotonic()
subprocess.run(sys.argv[1:], stdout=sys.stderr, check=True)
print(time.monotonic() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024)
"""


@dataclass(frozen=True)
class Cost:
    seconds: float
    peak_bytes: float

    def __str__(self):
        return f"{self.seconds:6.1f} s  {self.peak_bytes / 1e9:.2f} GB"


def run(*command) -> Cost:
    environment = os.environ | {"OMP_NUM_THREADS": str(torch.get_num_threads()), "DO_NOT_TRACK": "1"}
    launch = [sys.executable, "-c", LAUNCHER, *map(str, command)]
    result = subprocess.run(launch, env=environment, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr[-3000:])
    return Cost(*map(float, result.stdout.split()))


def mean_kl(original: Path, *quantized: Path) -> list[float]:
    """On the persona chats, by plain transformers in float32, so that neither side measures itself."""
    rows = map(json.loads, shared_data("persona_chats.jsonl").read_text().splitlines()[:KL_CHATS])
    roles = {"Bot": "assistant", "User": "user"}
    chats = [
        [{"role": "system", "content": row["memory"]}]
        + [{"role": roles[turn["sender"]], "content": turn["message"]} for turn in row["chat_history"]]
        for row in rows
    ]
    models = [
        transformers.AutoModelForCausalLM.from_pretrained(f, dtype=torch.float32)
        for f in (original, *quantized)
    ]
    divergences = []
    with torch.no_grad():
        for tokens in tokenize(original, chats, KL_TOKENS):
            p, *others = (model(torch.tensor([tokens])).logits[0].log_softmax(-1) for model in models)
            divergences.append(torch.stack([(p.exp() * (p - q)).sum(-1) for q in others]))
    return torch.cat(divergences, dim=1).mean(dim=1).tolist()


def weight_error(original: Path, quantized: Path) -> float:
    """Relative root mean square, over every tenth projection. Random weights have no meaningful KL."""
    before, after = Checkpoint.whole(original), Checkpoint.whole(quantized)
    error = total = 0.0
    for name in sorted(filter(families.is_projection, before.tensors))[::10]:
        weight = before.read(name, CPU).float()
        stored, scale = after.read(f"{name}_packed", CPU), after.read(f"{name}_scale", CPU).float()
        error += (codes.decode(stored, scale, scheme_in(after.config)) - weight).square().sum().item()
        total += weight.square().sum().item()
    return (error / total) ** 0.5


def s0(model: Path, peer: str, work: Path) -> None:
    source, out = make_checkpoint(work / "source", FOUR_GB, blocks_per_shard=4), work / "out"
    print(f"s0 of a generated checkpoint of {weight_bytes(source) / 1e9:.2f} GB in shared memory")
    commands = {
        "cp -r": ["cp", "-r"],
        "greenroom": [*OURS, "--no-damage"],
        "llm-compressor": [peer, PEER, "s0"],
    }
    costs = {}
    for name, command in commands.items():
        costs[name] = run(*command, source, out)
        print(
            f"  {name:16}{costs[name]}",
            "" if name == "cp -r" else f" weight error {weight_error(source, out):.5f}",
        )
        shutil.rmtree(out)
    copy, ours, theirs = (cost.seconds for cost in costs.values())
    print(f"  {theirs / ours:.1f} times as fast (target 5), and {ours / copy:.1f} times as long as copying")

    run(*commands["greenroom"], model, work / "ours")
    run(*commands["llm-compressor"], model, work / "theirs")
    print(
        "  KL on the real model: greenroom {:.5f}, llm-compressor {:.5f}".format(
            *mean_kl(model, work / "ours", work / "theirs")
        )
    )


def q4(model: Path, peer: str, work: Path) -> None:
    sequences = calibration_tokens(model)
    (work / "tokens.json").write_text(json.dumps(sequences))
    costs = {"greenroom": run(*OURS, "--no-damage", "--profile", "q4", model, work / "greenroom")}
    group_size = scheme_in(Checkpoint(work / "greenroom").config).group_size
    print(f"q4 in groups of {group_size}, calibrated on {sum(map(len, sequences)):,} tokens", flush=True)
    # Its default way of picking scales is its fastest, and its search that weighs activations its most exact.
    for observer in ("memoryless_minmax", "imatrix_mse"):
        options = ["--tokens", work / "tokens.json", "--group-size", group_size, "--observer", observer]
        costs[observer] = run(peer, PEER, "q4", model, work / observer, *options)
    kls = mean_kl(model, *(work / name for name in costs))
    for (name, cost), kl in zip(costs.items(), kls, strict=True):
        speed, gain = cost.seconds / costs["greenroom"].seconds, 1 - kls[0] / kl
        ratios = f"we are {speed:.1f} times as fast (target 3), with {gain:.0%} less KL (target 10%)"
        print(f"  {name:20}{cost}  KL {kl:.4f} ", "" if name == "greenroom" else ratios)


def memory(model: Path, peer: None, work: Path) -> None:
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    size = Size(hidden=576, inner=1536, blocks=4, vocabulary=len(tokenizer))
    for blocks in (size.blocks, 10 * size.blocks):
        source = make_checkpoint(work / f"source-{blocks}", replace(size, blocks=blocks), 40, tokenizer)
        for profile in ("s0", "q4"):
            cost = run(*OURS, "--profile", profile, source, work / f"{profile}-{blocks}")
            print(
                f"{profile} and the damage measure, {blocks:2} blocks, {weight_bytes(source) / 1e6:.0f} MB: {cost}"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("measure", choices=["s0", "q4", "memory"])
    parser.add_argument("--peer", help="the python of an environment that has llmcompressor")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    if arguments.measure != "memory" and not arguments.peer:
        parser.error("this measure needs --peer")
    folder = Path(snapshot_download(arguments.model, allow_patterns=["*.json", "*.txt", "model.safetensors"]))
    with tempfile.TemporaryDirectory(dir="/dev/shm") as scratch:
        {"s0": s0, "q4": q4, "memory": memory}[arguments.measure](folder, arguments.peer, Path(scratch))
