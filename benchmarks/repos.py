"""How soon `greenroom check` refuses a broken repo, and what ten times the shards cost.

    .venv/bin/python -m benchmarks.repos [--shards N]

Repos come from a stand-in Hub on this machine. Each refusal is a whole process, imports included.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.processes import cost_of
from tests.support.hub import StandInHub, files_of

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
WEIGHTS = (".safetensors", ".bin")
BUDGET_GB = 0.05


def make_model(folder: Path, shards: int, tokenizer=None) -> dict[str, bytes]:
    from benchmarks.checkpoints import Size, make_checkpoint

    size = Size(hidden=384, inner=1024, blocks=shards, vocabulary=len(tokenizer) if tokenizer else 512)
    return files_of(make_checkpoint(folder, size, 1, tokenizer))


def make_lora(base: str, blocks: int, width: int = 384) -> dict[str, bytes]:
    import safetensors.torch
    import torch

    shapes = {"A": (8, width), "B": (width, 8)}
    tensors = {
        f"base_model.model.model.layers.{block}.self_attn.q_proj.lora_{part}.weight": torch.randn(shape) / 50
        for block in range(blocks)
        for part, shape in shapes.items()
    }
    return {
        "adapter_config.json": json.dumps({"peft_type": "LORA", "base_model_name_or_path": base}).encode(),
        "adapter_model.safetensors": safetensors.torch.save(tensors),
    }


def refusals(work: Path, hub: StandInHub, shards: int, tokenizer) -> None:
    from tests.support.repos import as_pickles, edited, shards_of

    files = make_model(work / "broken", shards, tokenizer)
    last, pickles = shards_of(files)[-1], as_pickles(files)
    last_pickle = max(name for name in pickles if name.startswith("pytorch_model-"))
    hub.push("broken/base", files)
    broken = {
        "cut-off-shard": (files | {last: files[last][:-1]}, "is cut off"),
        "cut-off-pickle": (files | pickles | {last_pickle: pickles[last_pickle][:-99]}, "is cut off"),
        "added-tokens": (files | edited(files, "config.json", vocab_size=50_000), "vocab_size"),
        "adapter-of-another-base": (make_lora("broken/base", shards, width=512), "has the shape"),
        "endless-template": (files | {"chat_template.jinja": b"{{ 9 ** (9 ** 9) }}"}, "runs longer"),
    }
    total = sum(len(files[name]) for name in shards_of(files))
    print(f"Refusals, of {total / 1e6:.0f} MB in {shards} shards (targets: 10 s, 1%)")
    for name, (pushed, cause) in broken.items():
        hub.push(f"broken/{name}", pushed)
        hub.served.clear()
        start = time.monotonic()
        result = subprocess.run(
            [sys.executable, "-m", "greenroom", "check", f"broken/{name}"], capture_output=True, text=True
        )
        seconds, read = (
            time.monotonic() - start,
            sum(n for _, path, n in hub.served if path.endswith(WEIGHTS)),
        )
        if result.returncode != 2 or cause not in result.stderr:
            sys.exit(result.stderr)
        print(f"  {name:26}{seconds:5.1f} s, {read / total:.3%} of the weights")


def growth(work: Path, hub: StandInHub, fewest: int) -> None:
    from tests.support.repos import as_pickles

    print(
        f"Preflight and s0 packaging after imports, in {BUDGET_GB * 1000:.0f} MB of shared memory; peak memory"
    )
    for shards in (fewest, 10 * fewest):
        files = make_model(work / f"model-{shards}", shards)
        hub.push("growth/safetensors", files, branch=str(shards))
        hub.push(f"growth/pickles-{shards}", files | as_pickles(files))
        hub.push(
            "growth/adapter-on-pickles", make_lora(f"growth/pickles-{shards}", shards), branch=str(shards)
        )
        for repo in ("safetensors", "adapter-on-pickles"):
            cost = cost_of(sys.executable, "-m", __spec__.name, "--child", f"growth/{repo}", shards, work)
            checking, packaging = json.loads((work / "seconds.json").read_text())
            print(
                f"  {repo:20}{shards:4} shards {checking:6.2f} s {packaging:6.1f} s {cost.peak_bytes / 1e6:5.0f} MB"
            )


def child(repo: str, branch: str, work: str) -> None:
    import transformers

    import greenroom.quantization.streaming  # noqa: F401
    from greenroom.models.hub.repo import pin
    from greenroom.pipeline.preflight.model import inspect_model
    from greenroom.storage.artifacts.folder import FolderStore
    from tests.support.workshop import build_weights

    assert transformers.LlamaForCausalLM and transformers.AutoTokenizer
    target = {"device": "cpu", "shared_memory_gb": BUDGET_GB}
    with tempfile.TemporaryDirectory(dir=work) as store:
        start = time.monotonic()
        recipe = inspect_model(pin(repo, branch), "s0").recipe
        checked = time.monotonic()
        build_weights(recipe, FolderStore(Path(store)), target)
        Path(work, "seconds.json").write_text(json.dumps([checked - start, time.monotonic() - checked]))


def main(shards: int, work: Path, hub: StandInHub) -> None:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(TOKENIZER)
    # Only the processes that we start read these.
    os.environ.update(HF_ENDPOINT=hub.url, GREENROOM_HOME=str(work / "home"))
    refusals(work, hub, 3 * shards, tokenizer)
    growth(work, hub, shards)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shards", type=int, default=10)
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        child(*options.child)
    else:
        with tempfile.TemporaryDirectory() as folder, StandInHub() as stand_in:
            main(options.shards, Path(folder), stand_in)
