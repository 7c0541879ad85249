"""llm-compressor's side of the quantization benchmark. Runs in an environment of its own."""

import argparse
import json
from pathlib import Path

import torch
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme


def fastest_dtype():
    """A CPU without bfloat16 instructions is several times as fast in float32."""
    return torch.bfloat16 if "avx512_bf16" in Path("/proc/cpuinfo").read_text() else torch.float32


def round_to_8_bits(args):
    from llmcompressor import model_free_ptq

    ignore = ["lm_head", "model.embed_tokens"]
    # Its preset W8A16 has groups of 128 columns, which s0 has not and SmolLM2 cannot have.
    scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(num_bits=8, strategy="channel"))
    model_free_ptq(args.source, args.out, scheme=scheme, ignore=ignore, device="cpu")


def gptq(args):
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.gptq import GPTQModifier
    from transformers import AutoModelForCausalLM

    sequences = json.loads(args.tokens.read_text())
    model = AutoModelForCausalLM.from_pretrained(args.source, dtype=fastest_dtype())
    weights = QuantizationArgs(
        num_bits=4, strategy="group", group_size=args.group_size, observer=args.observer
    )
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    oneshot(
        model=model,
        dataset=Dataset.from_dict(
            {"input_ids": sequences, "attention_mask": [[1] * len(s) for s in sequences]}
        ),
        recipe=GPTQModifier(config_groups={"group_0": scheme}, ignore=["lm_head"]),
        num_calibration_samples=len(sequences),
    )
    model.save_pretrained(args.out, save_compressed=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("profile", choices=["s0", "q4"])
    parser.add_argument("source")
    parser.add_argument("out")
    parser.add_argument("--tokens", type=Path, help="calibration sequences, as a JSON list of lists")
    parser.add_argument("--group-size", type=int)
    parser.add_argument("--observer", help="how it picks scales")
    arguments = parser.parse_args()
    {"s0": round_to_8_bits, "q4": gptq}[arguments.profile](arguments)
