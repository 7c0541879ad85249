"""llm-compressor's side of the quantization benchmark. Runs in an environment of its own."""

import argparse
import json
from functools import partial
from itertools import chain, islice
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


def four_bits(group_size, **observer):
    weights = QuantizationArgs(num_bits=4, strategy="group", group_size=group_size, **observer)
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    return {"config_groups": {"group_0": scheme}, "ignore": ["lm_head"]}


def gptq(group_size, **observer):
    from llmcompressor.modifiers.gptq import GPTQModifier

    return [GPTQModifier(**four_bits(group_size, **observer))]


def awq(group_size):
    from llmcompressor.modifiers.quantization import QuantizationModifier
    from llmcompressor.modifiers.transform.awq import AWQModifier
    from llmcompressor.pipelines.cache import IntermediatesCache

    # It pins activations for faster copies to a GPU, which fails where there is none.
    IntermediatesCache.pin_memory = lambda *_: None
    return [AWQModifier(duo_scaling="both"), QuantizationModifier(**four_bits(group_size))]


def autoround(group_size, **tuning):
    from llmcompressor.modifiers.autoround import AutoRoundModifier

    return [AutoRoundModifier(**four_bits(group_size), **tuning)]


RECIPES = {
    "gptq": gptq,
    "imatrix": partial(gptq, observer="imatrix_mse"),
    "awq": awq,
    "autoround": autoround,
    # What its makers publish as auto-round-light. The default has 200 steps for each block.
    "autoround-light": partial(autoround, iters=50, lr=5e-3),
}


def of_equal_length(sequences):
    """The ends of the long ones fill up the short ones. AutoRound would pad them, and fit the padding."""
    length = sum(map(len, sequences)) // len(sequences)
    ends = (token for sequence in sequences for token in sequence[length:])
    return [list(islice(chain(sequence, ends), length)) for sequence in sequences]


def calibrate(args):
    from datasets import Dataset
    from llmcompressor import oneshot
    from transformers import AutoModelForCausalLM

    sequences = json.loads(args.tokens.read_text())
    if args.recipe.startswith("autoround"):
        sequences = of_equal_length(sequences)
    model = AutoModelForCausalLM.from_pretrained(args.source, dtype=fastest_dtype())
    oneshot(
        model=model,
        dataset=Dataset.from_dict(
            {"input_ids": sequences, "attention_mask": [[1] * len(s) for s in sequences]}
        ),
        recipe=RECIPES[args.recipe](args.group_size),
        num_calibration_samples=len(sequences),
    )
    model.save_pretrained(args.out, save_compressed=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipe", choices=["s0", *RECIPES])
    parser.add_argument("source")
    parser.add_argument("out")
    parser.add_argument("--tokens", type=Path, help="calibration sequences, as a JSON list of lists")
    parser.add_argument("--group-size", type=int)
    arguments = parser.parse_args()
    (round_to_8_bits if arguments.recipe == "s0" else calibrate)(arguments)
