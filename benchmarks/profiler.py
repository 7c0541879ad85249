"""`greenroom profile` against a server whose delays are known, beside GuideLLM on the same server.

    python -m benchmarks.profiler [--guidellm VENV/bin/guidellm] [--delays FIRST_TOKEN INTER_TOKEN TOKENS]

GuideLLM needs an environment of its own: pip install guidellm.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.paced_server import paced_server

ROUNDS = 5
FIGURES = ("throughput", "latency_mean", "latency_p90", "ttft_mean", "inter_token_mean")
# GuideLLM writes its prompts with it. The server reads none of them.
TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def truth(clients, first_token, inter_token, tokens):
    latency = first_token + (tokens - 1) * inter_token
    return dict(zip(FIGURES, (clients / latency, latency, latency, first_token, inter_token), strict=True))


def ours(url, clients, folder):
    command = [sys.executable, "-m", "greenroom", "profile", "--url", url, "--json"]
    output = run([*command, "--clients", clients, "--requests", ROUNDS * clients], GREENROOM_HOME=folder)
    (level,) = json.loads(output)["latencies"]
    assert level["failed"] == 0, level["errors"]
    if level["client_bound"]:
        print("Greenroom warns that it was the bottleneck.")
    return level


def guidellm(program, url, clients, tokens, folder):
    report = Path(folder) / "guidellm.json"
    options = {
        "--backend": f"kind=openai_http,target={url}",
        "--profile": f"kind=concurrent,streams={clients}",
        "--constraint": f"kind=max_requests,count={ROUNDS * clients}",
        "--data": f"kind=synthetic_text,prompt_tokens=400,output_tokens={tokens}",
        "--tokenizer": f"kind=huggingface_auto,model={TOKENIZER}",
        "--output": f"kind=json,path={report}",
    }
    run([program, "run", "--disable-console", *(word for option in options.items() for word in option)])
    metrics = json.loads(report.read_text())["benchmarks"][0]["metrics"]
    assert metrics["request_totals"]["errored"] == 0
    found = (
        metrics["requests_per_second"]["successful"]["mean"],
        metrics["request_latency"]["successful"]["mean"],
        metrics["request_latency"]["successful"]["percentiles"]["p90"],
        metrics["time_to_first_token_ms"]["successful"]["mean"] / 1000,
        metrics["inter_token_latency_ms"]["successful"]["mean"] / 1000,
    )
    return dict(zip(FIGURES, found, strict=True))


def run(command, **environment):
    result = subprocess.run(
        [*map(str, command)], env=os.environ | environment, capture_output=True, text=True
    )
    if result.returncode:
        sys.exit(result.stderr[-3000:])
    return result.stdout


def main(arguments):
    first_token, inter_token, tokens = *arguments.delays[:2], int(arguments.delays[2])
    with paced_server(first_token, inter_token, tokens) as url, tempfile.TemporaryDirectory() as folder:
        for clients in arguments.clients:
            true, found = truth(clients, first_token, inter_token, tokens), ours(url, clients, folder)
            peer = arguments.guidellm and guidellm(arguments.guidellm, url, clients, tokens, folder)
            for figure in FIGURES:
                line = f"{clients:4} {figure:17} truth {true[figure]:8.4f}  ours {off(found, true, figure)}"
                if peer:
                    gap = found[figure] / peer[figure] - 1
                    line += f"  GuideLLM {off(peer, true, figure)}  ours against it {gap:+.1%}"
                print(line, flush=True)


def off(found, true, figure):
    return f"{found[figure]:8.4f} ({found[figure] / true[figure] - 1:+6.1%})"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--guidellm", help="the program")
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 256])
    # The default is a large model's pace: a reply takes 3.65 s.
    parser.add_argument("--delays", type=float, nargs=3, default=[0.5, 0.05, 64])
    main(parser.parse_args())
