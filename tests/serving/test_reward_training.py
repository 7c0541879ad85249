import pytest
import torch

from greenroom.serving import reward_training
from greenroom.serving.reward_training import train
from tests.serving.training_checks import CASES, examples, generated, scores

CPU = torch.device("cpu")


@pytest.mark.parametrize(("family", "epochs"), CASES)
def test_it_learns_a_preference(family, epochs):
    model, encode = generated(family)
    train(model, encode, examples(60), CPU, epochs=epochs)
    chosen, rejected = scores(model, encode, examples(40, seed=1))
    assert (chosen > rejected).float().mean() >= 0.95


def test_the_last_layer_of_a_bert_weighs_the_replys_tokens_alike_and_no_other():
    model, encode = generated("bert")
    train(model, encode, examples(40), CPU)
    model.set_attn_implementation("eager")
    inputs = encode(["what about the walk " * 20, "you"], ["thank you!", "no no, tell their sound"])
    weights = model(**inputs, output_attentions=True).attentions[-1][:, 0, 0]
    is_reply = inputs["token_type_ids"] * inputs["attention_mask"]
    torch.testing.assert_close(weights, is_reply / is_reply.sum(1, keepdim=True), atol=0.01, rtol=0)


def test_thumbs_alone_teach_it_and_put_a_neutral_reply_at_nothing():
    model, encode = generated("bert")
    thumbs = [
        each._replace(**{"rejected" if n % 2 else "chosen": None}) for n, each in enumerate(examples(80))
    ]
    train(model, encode, thumbs, CPU)
    chosen, rejected = scores(model, encode, examples(40, seed=1))
    assert chosen.min() > 0 > rejected.max()


@pytest.mark.parametrize(("rate", "is_kept"), [(1e-3, True), (30, False)])
def test_an_epoch_is_kept_only_if_it_helps(monkeypatch, rate, is_kept):
    monkeypatch.setattr(reward_training, "_LEARNING_RATE", rate)
    model, encode = generated("llama")
    before = model.get_input_embeddings().weight.clone()
    train(model, encode, examples(60), CPU, epochs=1)
    assert torch.equal(model.get_input_embeddings().weight, before) != is_kept
