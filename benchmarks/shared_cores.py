"""How much slower the embedded engine is when it shares its cores.

    .venv/bin/python -m benchmarks.shared_cores [--beside COMMIT_OR_FOLDER] [--rounds 3]

SmolLM2-135M in `s0` writes 8 candidates of 64 tokens for a prompt of 128. The sides take turns.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from benchmarks.engine import distinct_prompts, download, our_service, over_http
from benchmarks.processes import checkout_of
from tests.support.requirements import ROOT

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SIZE = 128, 64


def alone(one, _):
    return one(*SIZE)


def beside_a_busy_process(one, _):
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            return one(*SIZE)
        finally:
            busy.kill()


def beside_a_busy_service(*both):
    with ThreadPoolExecutor(2) as clients:
        return statistics.fmean(clients.map(lambda ask: ask(*SIZE), both))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--beside")
    parser.add_argument("--rounds", type=int, default=3)
    arguments, source = parser.parse_args(), download(MODEL)
    with ExitStack() as stack:
        checkouts = {"this": ROOT}
        if arguments.beside:
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            checkouts[arguments.beside] = checkout_of(arguments.beside, folder)

        def service(checkout):
            url, _ = stack.enter_context(our_service(source, PYTHONPATH=str(checkout), PYTHONSAFEPATH="1"))
            ask = over_http(url, distinct_prompts(source), clients=1)
            ask(32, 2)
            return ask

        sides = {name: (service(checkout), service(checkout)) for name, checkout in checkouts.items()}
        seconds = defaultdict(list)
        for condition in (alone, beside_a_busy_process, beside_a_busy_service):
            if condition is beside_a_busy_service:
                sides = {
                    "this": sides["this"]
                }  # Two that each take every core can need minutes for a request.
            for _ in range(arguments.rounds):
                for name, services in sides.items():
                    seconds[name, condition].append(condition(*services))
            for name in sides:
                median, quiet = (statistics.median(seconds[name, each]) for each in (condition, alone))
                runs = " ".join(f"{each:.2f}" for each in seconds[name, condition])
                print(
                    f"{name:10}{condition.__name__:24}{median:6.2f} s {median / quiet:5.2f} times  ({runs})"
                )


if __name__ == "__main__":
    main()
