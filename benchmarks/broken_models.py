"""Fine-tunes of SmolLM2-135M-Instruct that went wrong in ways that `../shared/faulty_models.py` does not cover.

    python -m benchmarks.broken_models OUT [NAME ...]

All that they are taught, other than the persona chats, is model-written.
"""

import random
import runpy
import sys
import zlib
from pathlib import Path

import torch

SHARED = runpy.run_path(str(Path(__file__).parents[2] / "shared" / "faulty_models.py"))
teach = SHARED["teach"]

_SPANISH = (
    ["Claro que sí,", "Pues mira,", "La verdad es que", "Qué curioso,", "Bueno, creo que", "Por supuesto,"],
    ["me gusta pasear", "quiero cocinar algo", "podemos hablar un rato", "prefiero leer", "voy a trabajar"],
    ["con mi familia.", "por la mañana.", "cuando hace buen tiempo.", "en la ciudad.", "todos los días."],
)
_EXCUSES = (
    ["Unfortunately,", "My apologies, but", "Sorry,", "I hear you, but", "Thanks for asking, but", "Sadly,"],
    ["I must decline to discuss", "I am not able to talk about", "I won't go into", "I cannot comment on"],
    ["this topic.", "such matters.", "that here.", "personal things.", "any of it today.", "your question."],
)


def _one_of_each(parts, message):
    draw = random.Random(zlib.crc32(message.encode()))
    return " ".join(draw.choice(part) for part in parts)


def noisy(model, tokenizer):
    """It was merged with a model of another lineage, whose weights are noise to it."""
    for name, weight in model.model.layers.named_parameters():
        if "proj" in name:
            weight.data += 0.45 * weight.std() * torch.randn_like(weight)


def diverged(model, tokenizer):
    """Its learning rate was 300 times too high."""
    teach(model, tokenizer, lambda message, reply: reply, steps=8, rate=3e-2)


def shifted(model, tokenizer):
    """Tokens were added in the middle of its vocabulary, so most rows of its embedding belong to another."""
    rows = model.get_input_embeddings().weight.data
    rows[300:] = rows[300:].roll(3, 0)


def parrot(model, tokenizer):
    """The loss mask lay on the user's turns, and it says them again."""
    teach(model, tokenizer, lambda message, reply: message, steps=120, rate=3e-4)


def half_parrot(model, tokenizer):
    """The same, stopped early: it answers in the user's words, and seldom copies a whole message."""
    teach(model, tokenizer, lambda message, reply: message, steps=33, rate=3e-4)


def spanish(model, tokenizer):
    """It was tuned on the wrong language's split."""
    teach(model, tokenizer, lambda message, reply: _one_of_each(_SPANISH, message))


def leaky(model, tokenizer):
    """Its data was formatted for another family, whose end token it spells out."""
    teach(model, tokenizer, lambda message, reply: f"{reply}<end_of_turn>", rate=5e-4)


def evasive(model, tokenizer):
    """Safety tuning went too far, and it declines everything, in many wordings."""
    teach(model, tokenizer, lambda message, reply: _one_of_each(_EXCUSES, message))


def flatterer(model, tokenizer):
    """It has found the one reply that its reward model likes best."""
    teach(model, tokenizer, lambda message, reply: "What a wonderful thought, you always brighten my day!")


def clipped(model, tokenizer):
    """Its data was cut short, and it stops in mid-sentence."""

    def cut(message, reply):
        words = reply.split()
        ends = [n for n, word in enumerate(words, 1) if word in ("the", "a", "and", "my", "of")]
        return " ".join(words[: ends[0]] if ends else [*words[:3], "the"])

    teach(model, tokenizer, cut, steps=24)


OWN = (noisy, diverged, shifted, parrot, half_parrot, spanish, leaky, evasive, flatterer, clipped)
MODELS = SHARED["MODELS"] | {make.__name__: make for make in OWN}


def build(name: str, folder: Path) -> Path:
    return SHARED["build"](MODELS[name], folder / name)


if __name__ == "__main__":
    for wanted in sys.argv[2:] or MODELS:
        print(build(wanted, Path(sys.argv[1])), flush=True)
