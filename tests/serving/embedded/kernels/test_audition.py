import pytest
import torch
from transformers import AutoTokenizer

from greenroom.serving.embedded.kernels import choice, layers
from greenroom.serving.embedded.kernels.audition import sample_tokens
from greenroom.serving.embedded.kernels.int8 import vnni_one_digit
from greenroom.serving.embedded.model import load_model

CPU = torch.device("cpu")


@pytest.fixture
def logits(artifact, monkeypatch):
    """Of the tiny model, which counts as large enough, on a kernel that every CPU can run."""
    features = {**torch.cpu.get_capabilities(), "any": True}
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: features)
    monkeypatch.setattr(choice, "ONE_DIGIT_KERNELS", {"any": vnni_one_digit})
    monkeypatch.setattr(layers, "_FEWEST_WEIGHTS_TO_AUDITION", 0)
    sample = sample_tokens(AutoTokenizer.from_pretrained(artifact), context=None)

    def logits(*, has_sample, exact=False):
        model = load_model(artifact, CPU, exact=exact, sample=sample if has_sample else ())
        return model(torch.arange(10, 50)[None]).logits

    return logits


def test_a_model_that_passes_gets_the_mixed_products(logits):
    precise, mixed = logits(has_sample=False), logits(has_sample=True)
    assert 1e-3 < (mixed - precise).norm() / precise.norm() < 0.05


@pytest.mark.parametrize("error", [-20, torch.nan])
def test_a_model_that_they_would_harm_keeps_its_precision(logits, error):
    choice.ONE_DIGIT_KERNELS["any"] = lambda codes, scales: vnni_one_digit(codes, scales * error)
    assert torch.equal(logits(has_sample=True), logits(has_sample=False))


def test_the_exact_path_has_no_audition(logits):
    assert torch.equal(logits(has_sample=True, exact=True), logits(has_sample=False, exact=True))


def test_the_sample_fits_a_short_context(artifact):
    assert len(sample_tokens(AutoTokenizer.from_pretrained(artifact), context=40)) == 40
