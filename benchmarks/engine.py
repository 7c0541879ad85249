"""The embedded engine beside `transformers.generate` and llama.cpp's server, on like prompts and the same threads.

    .venv/bin/python -m benchmarks.engine MODEL --llama-server PROGRAM --gguf FILE

MODEL is a Hub id, which is served as `s0`. FILE is the same model in Q8_0, and PROGRAM a native build.
Every prompt has 512 tokens, and no server meets one twice; every candidate has 64.
The sides take turns, so that a machine's drift meets them alike. transformers runs in float32 and, where the CPU
has it, bfloat16, and llama-server with two cache layouts; the faster of each counts.
"""

import argparse
import asyncio
import itertools
import json
import socket
import statistics
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import httpx
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.processes import THREADS
from greenroom.system.devices import fastest_dtype
from tests.serving.running import make_artifact, running_service, wait_for
from tests.support.requirements import shared_data

PROMPT_TOKENS, NEW_TOKENS, CANDIDATES = 512, 64, 8
WARM_UP = 32, 2
RATIOS = (
    ("transformers", "ours, 1 client", "3"),
    ("llama-server, 1 client", "ours, 1 client", "1.25"),
    ("llama-server, 8 clients", "ours, 8 clients", "1.25"),
    ("ours, 1 client", "ours, 1 candidate", "2 at most"),
)


def download(model):
    return Path(snapshot_download(model, allow_patterns=["*.json", "*.txt", "model.safetensors"]))


def distinct_prompts(folder):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    chats = [json.loads(line) for line in shared_data("persona_chats.jsonl").read_text().splitlines()]
    texts = ["\n".join(f"{m['sender']}: {m['message']}" for m in chat["chat_history"]) for chat in chats]
    for number in itertools.count():
        text = "\n".join(texts[(number + more) % len(texts)] for more in range(4))
        yield tokenizer.encode(f"{number}. {text}")[:PROMPT_TOKENS]


def body_for(prompt, candidates, tokens=NEW_TOKENS):
    sampling = {"temperature": 1, "top_k": 40, "top_p": 1, "min_p": 0, "ignore_eos": True}
    return {"prompt": prompt, "n": candidates, "max_tokens": tokens, **sampling}


@contextmanager
def our_service(source, **environment):
    with tempfile.TemporaryDirectory() as name:
        artifact = make_artifact(source, Path(name) / "artifact")
        threads = {"OMP_NUM_THREADS": str(THREADS), **environment}
        with running_service(
            Path(name), threads, model_path=str(artifact), generation={"best_of": 1}
        ) as running:
            running.wait_until_ready()
            yield str(running.client.base_url), running.process


@contextmanager
def llama_server(program, gguf, slots, cache_layout):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    context = slots * (PROMPT_TOKENS + NEW_TOKENS + 64)
    options = [
        "--model",
        gguf,
        "--port",
        port,
        "--threads",
        THREADS,
        "--parallel",
        slots,
        "--ctx-size",
        context,
        cache_layout,
    ]
    process = subprocess.Popen(
        [program, *map(str, options)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )

    def is_ready():
        assert process.poll() is None, "llama-server did not start"
        with suppress(httpx.TransportError):
            return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success

    try:
        wait_for(is_ready)
        yield f"http://127.0.0.1:{port}", process
    finally:
        process.kill()
        process.wait()


def over_http(url, prompts, clients, candidates=CANDIDATES):
    """A function that sends one request from each client at once, and returns the seconds for a request."""

    async def ask(http, prompt, tokens):
        answer = await http.post("/v1/completions", json=body_for(prompt, candidates, tokens))
        found = answer.raise_for_status().json()
        assert [choice["finish_reason"] for choice in found["choices"]] == ["length"] * candidates
        # llama-server counts one candidate's tokens.
        assert found["usage"]["completion_tokens"] in (tokens, tokens * candidates)

    async def seconds(prompt_tokens, tokens):
        sent = [next(prompts)[:prompt_tokens] for _ in range(clients)]
        async with httpx.AsyncClient(base_url=url, timeout=900, trust_env=False) as http:
            began = time.monotonic()
            await asyncio.gather(*(ask(http, prompt, tokens) for prompt in sent))
            return (time.monotonic() - began) / clients

    return lambda *size: asyncio.run(seconds(*size))


def by_transformers(source, dtype):
    model, prompts = AutoModelForCausalLM.from_pretrained(source, dtype=dtype), distinct_prompts(source)

    def seconds(prompt_tokens, tokens):
        ids, began = torch.tensor([next(prompts)[:prompt_tokens]]), time.monotonic()
        sampling = {"do_sample": True, "top_k": 40, "top_p": 1.0, "temperature": 1.0}
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        model.generate(
            ids, attention_mask=ids * 0 + 1, num_return_sequences=CANDIDATES, **sampling, **lengths
        )
        return time.monotonic() - began

    return seconds


def start_sides(servers, source, program, gguf):
    """For each side, its set-ups by name."""
    url, _ = servers.enter_context(our_service(source))
    prompts = distinct_prompts(source)
    # Without native bfloat16, transformers is several times slower in it.
    dtypes = {torch.float32, fastest_dtype(torch.device("cpu"))}

    def llama(clients):
        set_ups = {}
        for layout in ("--no-kv-unified", "--kv-unified"):
            peer, _ = servers.enter_context(llama_server(program, gguf, clients * CANDIDATES, layout))
            set_ups[layout] = over_http(peer, distinct_prompts(source), clients)
        return set_ups

    return {
        "transformers": {str(dtype): by_transformers(source, dtype) for dtype in dtypes},
        "ours, 1 candidate": {"s0": over_http(url, prompts, 1, candidates=1)},
        "ours, 1 client": {"s0": over_http(url, prompts, 1)},
        "llama-server, 1 client": llama(1),
        "ours, 8 clients": {"s0": over_http(url, prompts, 8)},
        "llama-server, 8 clients": llama(8),
    }


def take_turns(sides, rounds):
    """Each side's seconds in each round, in the set-up whose median is the lowest."""
    for set_ups in sides.values():
        for seconds in set_ups.values():
            seconds(*WARM_UP)
    results = {side: {name: [] for name in set_ups} for side, set_ups in sides.items()}
    for number in range(rounds):
        for side in reversed(sides) if number % 2 else sides:
            found = {name: seconds(PROMPT_TOKENS, NEW_TOKENS) for name, seconds in sides[side].items()}
            print(
                f"round {number + 1}  {side:24}", *(f"{n} {s:.2f} s " for n, s in found.items()), flush=True
            )
            for name, seconds in found.items():
                results[side][name].append(seconds)
            # One that is this far behind is not so by chance, and would only cost time.
            sides[side] = {n: sides[side][n] for n, s in found.items() if s < 1.5 * min(found.values())}
    return {
        side: min((each for each in set_ups.values() if len(each) == rounds), key=statistics.median)
        for side, set_ups in results.items()
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--llama-server", required=True)
    parser.add_argument("--gguf", required=True)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    torch.set_num_threads(THREADS)
    with ExitStack() as servers:
        sides = start_sides(servers, download(options.model), options.llama_server, options.gguf)
        results = take_turns(sides, options.rounds)

    print("\nSeconds for a request, and ratios within a round: the median (lowest to highest)")
    for side, seconds in results.items():
        print(f"{side:48}{spread(seconds)}")
    for slower, faster, target in RATIOS:
        ratios = [one / other for one, other in zip(results[slower], results[faster], strict=True)]
        print(f"{f'{slower} / {faster}':48}{spread(ratios)}  target {target}")


def spread(values):
    return f"{statistics.median(values):5.2f} ({min(values):.2f} to {max(values):.2f})"


if __name__ == "__main__":
    main()
