"""How close quantized models are to their original, measured so that neither quantizer judges itself."""

import json
from pathlib import Path

import torch
import transformers
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32

from greenroom.checkpoints import families
from greenroom.checkpoints.tensors import Checkpoint
from greenroom.quantization.chats import tokenize
from tests.support.requirements import shared_data

CPU = torch.device("cpu")
CHATS, TOKENS = 16, 384


def persona_kl(original: Path, *quantized: Path) -> torch.Tensor:
    """Of each model on each of the persona chats, as a mean per token, by plain transformers in float32."""
    rows = map(json.loads, shared_data("persona_chats.jsonl").read_text().splitlines()[:CHATS])
    roles = {"Bot": "assistant", "User": "user"}
    chats = [
        [{"role": "system", "content": row["memory"]}]
        + [{"role": roles[turn["sender"]], "content": turn["message"]} for turn in row["chat_history"]]
        for row in rows
    ]
    models = [
        transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        for folder in (original, *quantized)
    ]
    divergences = []
    with torch.no_grad():
        for tokens in tokenize(original, chats, TOKENS):
            p, *others = (model(torch.tensor([tokens])).logits[0].log_softmax(-1) for model in models)
            divergences.append(torch.stack([(p.exp() * (p - q)).sum(-1).mean() for q in others]))
    return torch.stack(divergences, dim=1)


def share_less(ours: torch.Tensor, theirs: torch.Tensor) -> tuple[float, float, float]:
    """By what share our mean is below theirs, and its 95% interval from resampling the chats in pairs."""
    draws = torch.randint(len(ours), (10_000, len(ours)), generator=torch.Generator().manual_seed(0))
    shares = 1 - ours[draws].mean(dim=1) / theirs[draws].mean(dim=1)
    low, high = shares.quantile(torch.tensor([0.025, 0.975])).tolist()
    return 1 - (ours.mean() / theirs.mean()).item(), low, high


def weight_error(original: Path, quantized: Path) -> float:
    """Relative root mean square, over every tenth 8-bit projection. Random weights have no meaningful KL."""
    before, after = Checkpoint.whole(original), Checkpoint.whole(quantized)
    error = total = 0.0
    for name in sorted(filter(families.is_projection, before.tensors))[::10]:
        weight = before.read(name, CPU).float()
        codes = unpack_from_int32(after.read(f"{name}_packed", CPU), 8, weight.shape)
        error += (codes * after.read(f"{name}_scale", CPU).float() - weight).square().sum().item()
        total += weight.square().sum().item()
    return (error / total) ** 0.5
