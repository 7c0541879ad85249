"""Random Llama checkpoints of any size, written a block at a time."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file

from tests.support.tiny_models import make_tokenizer


@dataclass(frozen=True)
class Size:
    hidden: int
    inner: int
    blocks: int
    vocabulary: int
    head: int = 64
    context: int = 2048


def make_checkpoint(folder: Path, size: Size, blocks_per_shard: int, tokenizer=None) -> Path:
    folder.mkdir(parents=True)
    shards = [{} for _ in range(0, size.blocks, blocks_per_shard)]
    shards[0]["model.embed_tokens.weight"] = (size.vocabulary, size.hidden)
    for block in range(size.blocks):
        shards[block // blocks_per_shard] |= {
            f"model.layers.{block}.{n}.weight": s for n, s in _block(size).items()
        }
    shards[-1] |= {"model.norm.weight": (size.hidden,), "lm_head.weight": (size.vocabulary, size.hidden)}

    torch.manual_seed(0)
    weight_map = {}
    for number, shapes in enumerate(shards, start=1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        save_file({name: _random(shape) for name, shape in shapes.items()}, folder / file, {"format": "pt"})
        weight_map |= dict.fromkeys(shapes, file)
    index = {"metadata": {"total_size": weight_bytes(folder)}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    (folder / "config.json").write_text(json.dumps(_config(size)))
    (tokenizer or make_tokenizer()).save_pretrained(folder)
    return folder


def weight_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.glob("*.safetensors"))


def parameters(size: Size) -> int:
    return size.blocks * sum(map(math.prod, _block(size).values())) + (2 * size.vocabulary + 1) * size.hidden


def _key_value_heads(size):
    heads = size.hidden // size.head
    return next(heads // share for share in (4, 3, 2, 1) if heads % share == 0)


def _block(size):
    square, narrow = (size.hidden, size.hidden), (_key_value_heads(size) * size.head, size.hidden)
    return {
        "input_layernorm": (size.hidden,),
        "post_attention_layernorm": (size.hidden,),
        "self_attn.q_proj": square,
        "self_attn.k_proj": narrow,
        "self_attn.v_proj": narrow,
        "self_attn.o_proj": square,
        "mlp.gate_proj": (size.inner, size.hidden),
        "mlp.up_proj": (size.inner, size.hidden),
        "mlp.down_proj": (size.hidden, size.inner),
    }


def _random(shape):
    return (torch.ones(shape) if len(shape) == 1 else torch.empty(shape).normal_(std=0.02)).bfloat16()


def _config(size):
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "dtype": "bfloat16",
        "hidden_size": size.hidden,
        "intermediate_size": size.inner,
        "num_hidden_layers": size.blocks,
        "num_attention_heads": size.hidden // size.head,
        "num_key_value_heads": _key_value_heads(size),
        "vocab_size": size.vocabulary,
        "max_position_embeddings": size.context,
        "tie_word_embeddings": False,
    }
