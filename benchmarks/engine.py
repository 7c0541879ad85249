"""The embedded engine beside `transformers.generate` and llama.cpp's server, on the same prompts and threads.

    .venv/bin/python -m benchmarks.engine MODEL --llama-server PROGRAM --gguf FILE

MODEL is a Hub id, which is served as `s0`. FILE is the same model in Q8_0, and PROGRAM a native build.
Every prompt has 512 tokens and is used once on each side; every candidate has 64.
transformers runs in two dtypes and llama-server with two cache layouts; the faster of each counts.
"""

import argparse
import asyncio
import itertools
import json
import socket
import subprocess
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import psutil
import torch
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.processes import THREADS
from tests.serving.running import make_artifact, running_service, wait_for
from tests.support.requirements import shared_data

PROMPT_TOKENS, NEW_TOKENS, CANDIDATES = 512, 64, 8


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
def our_service(source):
    with tempfile.TemporaryDirectory() as name:
        artifact = make_artifact(source, Path(name) / "artifact")
        threads = {"OMP_NUM_THREADS": str(THREADS)}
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


async def requests_per_second(url, prompts, clients, rounds, candidates):
    async def ask(prompt, tokens=NEW_TOKENS):
        answer = await http.post("/v1/completions", json=body_for(prompt, candidates, tokens))
        choices = answer.raise_for_status().json()["choices"]
        assert [choice["finish_reason"] for choice in choices] == ["length"] * candidates

    async def client():
        for _ in range(rounds):
            await ask(next(prompts))

    async with httpx.AsyncClient(base_url=url, timeout=900, trust_env=False) as http:
        await ask(next(prompts)[:32], tokens=2)
        began = time.monotonic()
        await asyncio.gather(*(client() for _ in range(clients)))
        return clients * rounds / (time.monotonic() - began)


def by_transformers(source, prompts):
    """The rate in its fastest dtype, and that dtype."""
    torch.set_num_threads(THREADS)

    def seconds(model, prompt, tokens):
        ids, began = torch.tensor([prompt]), time.monotonic()
        sampling = {"do_sample": True, "top_k": 40, "top_p": 1.0, "temperature": 1.0}
        lengths = {"min_new_tokens": tokens, "max_new_tokens": tokens}
        model.generate(
            ids, attention_mask=ids * 0 + 1, num_return_sequences=CANDIDATES, **sampling, **lengths
        )
        return time.monotonic() - began

    rates = {}
    for dtype in (torch.float32, torch.bfloat16):
        model = AutoModelForCausalLM.from_pretrained(source, dtype=dtype)
        seconds(model, next(prompts)[:32], 2)
        rates[dtype] = 1 / seconds(model, next(prompts), NEW_TOKENS)
    return max(rates.values()), max(rates, key=rates.get)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--llama-server", required=True)
    parser.add_argument("--gguf", required=True)
    parser.add_argument("--rounds", type=int, default=3, help="Requests of a lone client.")
    options = parser.parse_args()
    source = download(options.model)

    def measure(name, url, process, prompts, clients, candidates=CANDIDATES):
        rate = asyncio.run(
            requests_per_second(url, prompts, clients, -(-options.rounds // clients), candidates)
        )
        memory = psutil.Process(process.pid).memory_info().rss / 1e9
        print(
            f"{name:30}{clients} clients, {candidates} candidates  {1 / rate:6.2f} s a request  {memory:.2f} GB"
        )
        return rate

    with our_service(source) as service:
        prompts = distinct_prompts(source)
        ours = {clients: measure("greenroom", *service, prompts, clients) for clients in (1, 8)}
        single = measure("greenroom", *service, prompts, 1, candidates=1)
    llama = dict.fromkeys(ours, 0)
    for clients, layout in itertools.product(ours, ("--no-kv-unified", "--kv-unified")):
        with llama_server(options.llama_server, options.gguf, clients * CANDIDATES, layout) as server:
            rate = measure(f"llama-server {layout}", *server, distinct_prompts(source), clients)
        llama[clients] = max(llama[clients], rate)
    plain, dtype = by_transformers(source, distinct_prompts(source))
    print(f"transformers, {dtype}: {1 / plain:.2f} s a request")

    print(f"\nagainst transformers              {ours[1] / plain:5.2f}x   target 3")
    for clients in ours:
        print(
            f"against llama-server, {clients} clients   {ours[clients] / llama[clients]:5.2f}x   target 1.25"
        )
    print(f"8 candidates against 1            {single / ours[1]:5.2f}x   target 2 at most")


if __name__ == "__main__":
    main()
