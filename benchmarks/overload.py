"""200 clients on one service for 2 minutes: every request is answered or refused with 429, and memory is flat.

    .venv/bin/python -m benchmarks.overload [MODEL]

A client that is refused waits as Retry-After says. The run ends when the last answer is in.
"""

import asyncio
import sys
import time
from collections import Counter

import httpx
import psutil

from benchmarks.engine import CANDIDATES, body_for, distinct_prompts, download, our_service

CLIENTS, SECONDS = 200, 120
# Memory is flat if it grows no more than this after a first batch, which also fills the prefix cache.
MOST_GROWTH, FIRST_BATCH = 1.1, 8


async def overload(url, service, prompts):
    outcomes, peaks, began = Counter(), [], time.monotonic()

    async def client():
        body = body_for(next(prompts), CANDIDATES)
        while time.monotonic() - began < SECONDS:
            try:
                answer = await http.post("/v1/completions", json=body)
            except httpx.HTTPError as error:
                outcomes[type(error).__name__] += 1
                continue
            outcomes[answer.status_code] += 1
            if answer.status_code == 429:
                await asyncio.sleep(float(answer.headers["Retry-After"]))
            else:
                body = body_for(next(prompts), CANDIDATES)

    limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
    async with httpx.AsyncClient(base_url=url, timeout=900, limits=limits, trust_env=False) as http:
        clients = asyncio.gather(*(client() for _ in range(CLIENTS)))
        while not clients.done():
            peak = 0
            for _ in range(30):
                await asyncio.wait([clients], timeout=1)
                peak = max(peak, service.memory_info().rss)
            peaks.append((outcomes[200], peak))
            print(
                f"to {time.monotonic() - began:4.0f} s  peak {peak / 1e9:.2f} GB  {dict(outcomes)}",
                flush=True,
            )
        await clients
    if others := set(outcomes) - {200, 429}:
        sys.exit(f"Some requests were neither answered nor refused with 429: {others}")
    full = next(peak for answered, peak in peaks if answered >= FIRST_BATCH)
    if (growth := max(peak for _, peak in peaks) / full) > MOST_GROWTH:
        sys.exit(f"Memory is not flat: it grew by {growth - 1:.0%} after the first batch.")


def main():
    source = download(sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct")
    with our_service(source) as (url, process):
        asyncio.run(overload(url, psutil.Process(process.pid), distinct_prompts(source)))


if __name__ == "__main__":
    main()
