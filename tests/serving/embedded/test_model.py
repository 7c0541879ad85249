import json
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from greenroom.quantization.plan import Scheme
from greenroom.quantization.rounding import pack_nibbles
from greenroom.serving.embedded import kernels
from greenroom.serving.embedded.kernels import Stack, StackedLinear, integer_product
from greenroom.serving.embedded.model import load_model
from tests.serving.running import make_artifact
from tests.support.requirements import shared_data
from tests.support.tiny_models import make_chat_model

CPU = torch.device("cpu")
MOST_ADDED_KL = 0.01


@pytest.mark.usefixtures("in_bfloat16")
def test_a_large_model_in_pytorchs_own_format_is_not_widened(tmp_path):
    stored = make_chat_model(tmp_path) / "model.safetensors"
    torch.save(load_file(stored), tmp_path / "pytorch_model.bin")
    stored.unlink()
    assert load_model(tmp_path, torch.device("cpu")).dtype == torch.bfloat16


def test_weights_are_put_on_kernels_with_only_the_cores_that_are_free(artifact, monkeypatch, request):
    def packing(*arguments):
        threads.add(torch.get_num_threads())
        return integer_product(*arguments)

    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(2)
    threads = set()
    monkeypatch.setattr(kernels, "_CORES", SimpleNamespace(threads=lambda: 1))
    monkeypatch.setattr(kernels, "integer_product", packing)
    load_model(artifact, CPU)
    assert threads == {1}


def divergence(exact, found):
    exact, found = exact.float().log_softmax(-1), found.float().log_softmax(-1)
    return (exact.exp() * (exact - found)).sum(-1).mean()


@pytest.mark.parametrize("profile", ["s0", "q4"])
@torch.inference_mode()
def test_weights_stay_quantized_on_a_kernel_and_without_one_if_memory_is_short(
    profile, tmp_path, monkeypatch
):
    model = make_chat_model(tmp_path / "model", initializer_range=0.2)
    folder = make_artifact(model, tmp_path / "artifact", profile)
    tokens = torch.randint(300, (1, 64), generator=torch.Generator().manual_seed(0))
    expected = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)(tokens).logits
    monkeypatch.setattr("greenroom.serving.embedded.model._has_room_to_decompress", lambda _: False)
    for exact, bound in ((False, MOST_ADDED_KL), (True, 1e-6)):
        loaded = load_model(folder, CPU, exact=exact)
        assert all(p.ndim == 1 for p in loaded.model.layers.parameters())
        assert divergence(expected, loaded(tokens).logits) < bound


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """As `s0`. A trained model has outliers in its activations, which a random one lacks."""
    source = snapshot_download(
        "HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "model.safetensors"]
    )
    return make_artifact(Path(source), tmp_path_factory.mktemp("trained") / "s0")


@pytest.fixture(scope="module")
def chats(trained):
    """Rounding harms a very short chat, and one in another script, twice as much as a usual one."""
    chat = json.loads(shared_data("persona_chats.jsonl").read_text().splitlines()[0])["chat_history"]
    usual = [
        {"role": "user" if m["sender"] == "User" else "assistant", "content": m["message"]} for m in chat
    ]
    odd = [[{"role": "user", "content": text}] for text in ("Hi", "今天天气很好。我想去公园散步。")]
    tokenizer = AutoTokenizer.from_pretrained(trained)
    return [
        tokenizer.apply_chat_template(messages, return_tensors="pt")["input_ids"][:, :192]
        for messages in (usual, *odd)
    ]


def most_added(expected, model, chats):
    return max(divergence(logits, model(chat).logits) for logits, chat in zip(expected, chats, strict=True))


@pytest.mark.real_model
@torch.inference_mode()
def test_the_kernels_add_little_to_a_real_models_divergence(trained, chats, request):
    exact = load_model(trained, CPU, exact=True)
    expected = [exact(chat).logits for chat in chats]
    assert most_added(expected, load_model(trained, CPU), chats) < MOST_ADDED_KL / 10
    request.getfixturevalue("in_bfloat16")
    narrow = load_model(trained, CPU)
    assert narrow.dtype == torch.bfloat16
    assert most_added(expected, narrow, chats) < MOST_ADDED_KL

    # GPTQ would take a minute, and the kernel cannot tell its codes from plainly rounded ones.
    products = {}
    for name, layer in exact.model.named_modules():
        if isinstance(layer, torch.nn.Linear):
            groups = layer.weight.unflatten(1, (-1, 64))
            scales = (groups.abs().amax(-1) / 7.5).bfloat16().float()
            codes = (groups / scales[..., None]).round().clamp(-8, 7)
            layer.weight.copy_((codes * scales[..., None]).flatten(1))
            products[name] = integer_product(pack_nibbles(codes.flatten(1)), scales, Scheme(4, 64))
    expected = [exact(chat).logits for chat in chats]
    for name, product in products.items():
        if product:
            exact.model.set_submodule(name, StackedLinear(Stack(product, [1]), 0, None))
    assert most_added(expected, exact, chats) < MOST_ADDED_KL
