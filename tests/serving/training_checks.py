"""Models and examples to train on. Needs no pytest, so that scripts/gpu can use it."""

import random
from functools import partial

import torch
import transformers
from tokenizers import Tokenizer, processors

from greenroom.serving.reward_training import Example
from tests.support.tiny_models import make_tokenizer

# A BERT gets a pooling layer and a fitted head, unless it is to be tuned, as any other model is.
CASES = [("bert", None), ("bert", 1), ("llama", None)]
_WORDS = ["the", "walk", "tell", "read", "sound", "about", "what", "their", "and", "you"]


def examples(count, seed=0):
    """People here like thanks, and dislike a no."""
    chance = random.Random(seed)

    def text(*end):
        return " ".join([*chance.choices(_WORDS, k=chance.randint(3, 6)), *end])

    return [Example(text(), text("thank you!"), text("no no"), chance.getrandbits(64)) for _ in range(count)]


def pair_tokenizer(names=("input_ids", "token_type_ids", "attention_mask")):
    """As BERT's, it opens with a token for the head, and says which tokens are the second text's."""
    plain = make_tokenizer(chat_template=None)
    backend, mark = Tokenizer.from_str(plain.backend_tokenizer.to_str()), plain.eos_token
    backend.post_processor = processors.TemplateProcessing(
        single=f"{mark} $A", pair=f"{mark} $A {mark} $B:1", special_tokens=[(mark, plain.eos_token_id)]
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, pad_token=plain.pad_token, eos_token=mark, model_input_names=list(names)
    )


def generated(family, **changes):
    tokenizer = pair_tokenizer() if family == "bert" else make_tokenizer(chat_template=None)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3, "num_attention_heads": 2}
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=len(tokenizer),
        pad_token_id=tokenizer.pad_token_id,
        num_labels=1,
        **sizes | changes,
    )
    torch.manual_seed(0)
    encode = partial(tokenizer, padding=True, return_tensors="pt")
    return transformers.AutoModelForSequenceClassification.from_config(config), encode


@torch.no_grad()
def scores(model, encode, examples):
    """Of the chosen replies, and of the rejected."""
    contexts, *sides, _ = map(list, zip(*examples, strict=True))
    return [model(**encode(contexts, side).to(model.device)).logits[:, 0].cpu() for side in sides]
