"""The engine, and the fit: how well a model predicts given replies, of which the loss gate is made."""

import asyncio
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from unittest import mock

import numpy as np
import torch

from benchmarks.checkpoints import Size, parameters
from benchmarks.gpu.bench import CPU, VOCABULARY
from benchmarks.gpu.table import at_most
from greenroom.checkpoints.templates import open_tokenizer
from greenroom.formats.profiles import quantizing_profiles
from greenroom.quantization.quantize import quantize_folder
from greenroom.serving.embedded import model as loading
from greenroom.serving.embedded.engine import EmbeddedEngine, Limits
from greenroom.serving.embedded.runner import PackedRunner
from greenroom.serving.engine import Sampling, collect
from tests.quantization.models import make_family

LARGE = Size(hidden=3072, inner=8192, blocks=28, vocabulary=131072, head=128)
SMALL = Size(hidden=32, inner=32, blocks=1, vocabulary=VOCABULARY, head=16)

_FAMILIES = ("llama", "gemma3_text", "mixtral")
# In nats a token. A CPU computes these small models in float32, and a GPU in the dtype that they are stored in.
# In bfloat16, a CPU is 0.006 away from its own float32.
_MOST_ERROR = {torch.float32: 1e-3, torch.bfloat16: 0.05}
_GREEDY = Sampling(temperature=0, max_tokens=8, logprobs=2)
_SAMPLED = replace(
    _GREEDY,
    n=4,
    seed=1,
    temperature=0.9,
    top_k=50,
    top_p=0.95,
    min_p=0.001,
    min_tokens=2,
    presence_penalty=0.2,
    repetition_penalty=1.1,
    logit_bias={5: 1.0},
)


def check(bench):
    """Each figure is the worst of the families."""
    for dtype, most in _MOST_ERROR.items():
        families = _FAMILIES[:1] if bench.is_small else _FAMILIES
        errors = [_compare(bench, _generated(bench, family, dtype)) for family in families]
        error, changed = np.max(errors, axis=0)
        name = str(dtype).removeprefix("torch.")
        yield at_most(f"{name}: log-probabilities of its replies, mean gap from the CPU's", error, most)
        if dtype == torch.float32:
            yield at_most("float32: seeded replies that differ from the CPU's", changed, 0.1, ".0%")


def check_quantized(bench):
    source = _generated(bench, "llama", torch.bfloat16)
    for profile in quantizing_profiles():
        quantize_folder(source, artifact := bench.folder / profile, profile, bench.device)
        open_tokenizer(source).save_pretrained(artifact)
        decompressed, _ = _compare(bench, artifact)
        with mock.patch.object(loading, "_has_room_to_decompress", return_value=False):
            packed, _ = _compare(bench, artifact)
        what = f"`{profile}`: log-probabilities of its replies, mean gap from the CPU's"
        # fp8 rounds activations, so the least difference can change a code.
        most = _MOST_ERROR[torch.bfloat16] * (3 if profile == "fp8" else 1)
        yield at_most(what, np.max([decompressed, packed]), most)


def _compare(bench, folder):
    """Requests share passes, long prompts take several, and the second round begins from cached prefixes."""
    engine, reference = _load(folder, bench.device), _load(folder, CPU)
    prompts = [_tokens(length) for length in ((7, 140) if bench.is_small else (1, 7, 140, 600))]
    gaps, changed = [], []
    for requests in ([(each, _GREEDY) for each in prompts], [([*each, 9], _SAMPLED) for each in prompts]):
        found, expected = _generate(engine, requests), _generate(reference, requests)
        for (prompt, _), ours, theirs in zip(requests, found, expected, strict=True):
            changed += [_written(one) != _written(other) for one, other in zip(ours, theirs, strict=True)]
            # In bfloat16 a close race has another winner, so the CPU reads what the device has written.
            reading = (prompt + _written(ours[-1]), Sampling(max_tokens=0, prompt_logprobs=0))
            ((read,),) = _generate(reference, [reading])
            pairs = zip(ours[-1].logprobs, read.prompt_logprobs[len(prompt) - 1 :], strict=True)
            gaps += [abs(one.logprob - other.logprob) for one, other in pairs]
    return np.mean(gaps), np.mean(changed)


def check_fit(bench):
    """Ranks and log-probabilities are all that the measure asks of a device."""
    ours, theirs = ([token for reply in side for token in reply] for side in _predictions(bench))
    change = np.log([token.rank for token in ours]).sum() / np.log([token.rank for token in theirs]).sum() - 1
    yield at_most(
        "bfloat16: mean log rank of the replies' tokens, against the CPU's", abs(change), 0.02, ".1%"
    )
    gaps = np.subtract(*([token.top_logprobs for token in side] for side in (ours, theirs)))
    what = "bfloat16: likeliest log-probabilities, mean gap from the CPU's"
    yield at_most(what, np.abs(gaps).mean(), _MOST_ERROR[torch.bfloat16])


def check_loss(bench):
    from greenroom.evaluation.measures.loss import calibrated_bits

    ours, theirs = (sum(calibrated_bits(side)) for side in _predictions(bench))
    yield at_most("bfloat16: calibrated loss, against the CPU's", abs(ours / theirs - 1), 0.01, ".1%")


def _predictions(bench):
    """The device's and the CPU's, of replies that the model itself might write."""
    folder = _generated(bench, "llama", torch.bfloat16)
    engine, reference, prompt = _load(folder, bench.device), _load(folder, CPU), _tokens(40)
    sampling = Sampling(n=4 if bench.is_small else 32, max_tokens=32, seed=1, logprobs=0, ignore_eos=True)
    (replies,) = _generate(reference, [(prompt, sampling)])
    return [
        [asyncio.run(side.predict(prompt, _written(each))) for each in replies]
        for side in (engine, reference)
    ]


def time(bench):
    size, read, written, held_out = (SMALL, 32, 4, 2) if bench.is_small else (LARGE, 512, 64, 64)
    folder = bench.checkpoint("model", size)
    engine, seconds = bench.timed(lambda: _load(folder, bench.device))
    yield bench.timing(f"loading {parameters(size) / 1e9:.2g}B", f"{seconds:.1f} s")
    sampling = Sampling(max_tokens=written, top_k=40, ignore_eos=True)
    # Of another length, so that what a GPU prepares for each new shape is timed, as users would meet it.
    _generate(engine, [(_tokens(read // 4), replace(sampling, n=2))])
    for prompts, n in ((1, 1), (1, 8), (8, 8)):
        # Each has its own salt, and so no cached prefix.
        requests = [
            (_tokens(read), replace(sampling, n=n, cache_salt=f"{prompts} {n} {i}")) for i in range(prompts)
        ]
        replies, seconds = bench.timed(lambda requests=requests: _generate(engine, requests))
        rate = sum(each.tokens for candidates in replies for each in candidates) / seconds
        what = f"{prompts} x {n} candidates at once, {read} tokens in and {written} out"
        yield bench.timing(what, f"{seconds:.2f} s, {rate:.0f} tokens/s")
    texts = [(_tokens(read // 2 + number), _tokens(written)) for number in range(held_out)]
    _, seconds = bench.timed(lambda: [asyncio.run(engine.predict(*text)) for text in texts])
    yield bench.timing(f"the fit of {held_out} replies of {written} tokens", f"{seconds:.2f} s")


def _generated(bench, family, dtype):
    """Its heads are as wide as real ones, and so take the same kernels."""
    sizes = {} if bench.is_small else {"hidden_size": 256, "head_dim": 64, "initializer_range": 0.05}
    return make_family(bench.folder / f"{family}-{dtype}", family, dtype=dtype, shard_size="1GB", **sizes)


def _load(folder, device):
    model = loading.load_model(folder, device, exact=True)
    vocabulary = loading.read_vocabulary(folder, model, open_tokenizer(folder))
    # A service would hide an error of this runner, by taking a slower one.
    return EmbeddedEngine(PackedRunner(model), vocabulary, Limits(context=2048), ThreadPoolExecutor(1))


def _generate(engine, requests):
    async def together():
        return await asyncio.gather(*(collect(engine.generate(*request)) for request in requests))

    return asyncio.run(together())


def _tokens(length):
    return random.Random(length).choices(range(3, 300), k=length)


def _written(candidate):
    return [scored.token for scored in candidate.logprobs]
