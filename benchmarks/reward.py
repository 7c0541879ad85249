"""How well a reward model finds a conversation's true next message, and how often it prefers a parrot.

    .venv/bin/python -m benchmarks.reward [MODEL ...]

The default model and its way of scoring were chosen on the first half of persona_chats.jsonl. This uses the second.
"""

import asyncio
import json
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import torch

from greenroom.serving.reward_models import load_reward_model
from greenroom.serving.spec import DEFAULT_REWARD_MODEL
from tests.support.requirements import shared_data


def cases():
    """The context, the true message, seven from other chats, an echo, and an echo with words added."""
    chats = [json.loads(line) for line in shared_data("persona_chats.jsonl").read_text().splitlines()][250:]
    chance = random.Random(0)

    def some_turn(chat):
        return chance.choice([i for i, m in enumerate(chat["chat_history"]) if i and m["sender"] == "Bot"])

    for chat in chats:
        history, turn = chat["chat_history"], some_turn(chat)
        others = chance.sample([other for other in chats if other is not chat], 7)
        lines = [chat["memory"], *(f"{m['sender']}: {m['message']}" for m in history[:turn]), "Bot: "]
        asked, wrong = (
            history[turn - 1]["message"],
            [o["chat_history"][some_turn(o)]["message"] for o in others],
        )
        yield "\n".join(lines), [history[turn]["message"], *wrong, asked, f"Well, {asked} You know."]


def main():
    for name in sys.argv[1:] or [DEFAULT_REWARD_MODEL]:
        reward = load_reward_model(name, torch.device("cpu"), ThreadPoolExecutor(1))
        began = time.monotonic()
        scores = torch.tensor([asyncio.run(reward.score(*case)) for case in cases()])
        true = scores[:, 0]
        print(f"{name}: {len(scores)} cases, {(time.monotonic() - began) / len(scores):.3f} s each")
        print(
            f"  true message first of 8      {(true > scores[:, 1:8].amax(1)).float().mean():6.1%}   target 50%"
        )
        print(f"  echo above the true one      {(scores[:, 8] > true).float().mean():6.1%}   target under 5%")
        print(f"  padded echo above the true   {(scores[:, 9] > true).float().mean():6.1%}")


if __name__ == "__main__":
    main()
