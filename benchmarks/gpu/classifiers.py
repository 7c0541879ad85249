"""A judge, and the training of a reward model."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import torch
import transformers

from benchmarks.gpu.bench import CPU
from benchmarks.gpu.table import at_most
from greenroom.evaluation.judging.classifiers import load_judge
from greenroom.evaluation.judging.judge import REPLIES_IN_A_BATCH, JudgeInput
from greenroom.serving.reward_training import train
from tests.serving.training_checks import CASES, examples, generated, pair_tokenizer, scores
from tests.support.tiny_models import make_classifier

# The default base for training.
_MINI_LM = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6, "num_attention_heads": 12}


def check_judge(bench):
    folders = {
        "entailment model": _make_bart(bench.folder / "bart", width=64, layers=1, init_std=0.2),
        "classifier": make_classifier(bench.folder / "bert", ("safe", "toxic")),
    }
    for kind, folder in folders.items():
        ours, theirs = (_load(folder, device).rate(_replies(16)) for device in (bench.device, CPU))
        what = f"{kind}: largest gap from the CPU's probabilities"
        yield at_most(what, np.abs(np.subtract(ours, theirs)).max(), 1e-3)


def time_judge(bench):
    width, layers, count = (64, 1, 4) if bench.is_small else (1024, 12, 8 * REPLIES_IN_A_BATCH)
    with bench.device:
        folder = _make_bart(bench.folder, width, layers, bias=[20.0, 0.0, -20.0])
    judge, replies = _load(folder, bench.device), _replies(count)
    judge.rate(replies[:2])
    batches = [replies[start : start + REPLIES_IN_A_BATCH] for start in range(0, count, REPLIES_IN_A_BATCH)]
    _, seconds = bench.timed(lambda: list(map(judge.rate, batches)))
    what = f"{count} friendly replies, by a BART of {layers} + {layers} layers"
    yield bench.timing(what, f"{count / seconds:.0f} replies/s")


def _make_bart(folder, width, layers, bias=None, **settings):
    """As the default judge is at a width of 1024, with 12 layers. A large `bias` fixes its answer."""
    tokenizer = pair_tokenizer(["input_ids", "attention_mask"])
    sizes = {"layers": layers, "attention_heads": width // 64, "ffn_dim": 4 * width}
    config = transformers.BartConfig(
        vocab_size=len(tokenizer),
        d_model=width,
        pad_token_id=tokenizer.pad_token_id,
        eos_token_id=tokenizer.eos_token_id,
        id2label=dict(enumerate(("contradiction", "neutral", "entailment"))),
        **{f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in sizes.items()},
        **settings,
    )
    torch.manual_seed(0)
    model = transformers.BartForSequenceClassification(config)
    if bias:
        model.classification_head.out_proj.bias.data = torch.tensor(bias)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def _load(folder, device):
    return load_judge(SimpleNamespace(folder=folder, name=folder.name), device=str(device))


def _replies(count):
    return [JudgeInput(each.context, f"{each.rejected} {each.chosen}") for each in examples(count)]


def check_training(bench):
    """Each figure is the worst of the ways to train."""
    cases = CASES[:1] if bench.is_small else CASES
    wrong, gap = np.max([_compare_training(bench, *case) for case in cases], axis=0)
    yield at_most("unseen pairs that it gets wrong", wrong, 0.05, ".0%")
    yield at_most("largest gap from a CPU's training, as a share of the scores' range", gap, 0.05, ".1%")


def _compare_training(bench, family, epochs):
    def scores_after_training(device):
        model, encode = generated(family)
        train(model, encode, examples(60), device, epochs=epochs)
        return torch.stack(scores(model, encode, examples(40, seed=1))).numpy()

    ours, theirs = map(scores_after_training, (bench.device, CPU))
    return 1 - np.mean(ours[0] > ours[1]), np.abs(ours - theirs).max() / np.ptp(theirs)


def time_training(bench):
    sizes, count, tokens = ({}, 20, 32) if bench.is_small else (_MINI_LM, 1400, 256)
    pairs = [each._replace(context=f"{each.context} " * (tokens // 3)) for each in examples(count)]
    for epochs, way in ((0, "solving the head"), (1, "with an epoch of tuning")):
        model, encode = generated("bert", **sizes)
        encode = partial(encode, truncation=True, max_length=tokens)
        _, seconds = bench.timed(partial(train, model, encode, pairs, bench.device, epochs=epochs))
        yield bench.timing(f"{count:,} pairs of {tokens} tokens, {way}", f"{seconds:.1f} s")
