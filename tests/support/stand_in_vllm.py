"""`vllm serve`, with our engine behind it. It takes no flag or field that vLLM is not known to take."""

import json
import os
import stat
import sys

from tests.support import vllm_facts


def install_programs(folder, gpus=()):
    """Puts `vllm` in the folder, and an `nvidia-smi` that lists (name, total MiB, free MiB) for each GPU."""
    from tests.support.requirements import ROOT

    rows = "".join(f"{n}, GPU-{n}, {total}, {free}, {name}\n" for n, (name, total, free) in enumerate(gpus))
    scripts = {
        "vllm": f"PYTHONPATH='{ROOT}' exec '{sys.executable}' -P -m {__name__} \"$@\"",
        "nvidia-smi": f"printf '{rows}'",
    }
    folder.mkdir(exist_ok=True)
    for name, script in scripts.items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(stat.S_IRWXU)
    return folder


async def _prompt_logprobs(engine, tokens):
    """The likeliest tokens' ids are made up, as our engine does not tell them."""
    places = [None]
    for token, found in zip(tokens[1:], await engine.predict(tokens[:1], tokens[1:]), strict=True):
        place = {token: {"logprob": found.top_logprobs[-1] - 1, "rank": found.rank}}
        for rank, logprob in enumerate(found.top_logprobs, 1):
            place[token if rank == found.rank else 10**6 + rank] = {"logprob": logprob, "rank": rank}
        places.append(place)
    return {"choices": [{"index": 0, "text": "", "prompt_logprobs": places}]}


def _as_strict_as_vllm(app, engine, context):
    from starlette.requests import Request
    from starlette.responses import JSONResponse

    async def strict(scope, receive, send):
        if scope["path"] in ("/health", "/v1/models"):
            return await app(scope, receive, send)
        data = await Request(scope, receive).body()
        body = json.loads(data)
        wrong = vllm_facts.objections(body, vllm_facts.COMPLETION_FIELDS)
        if scope["path"] != "/v1/completions" or wrong or len(body["prompt"]) + body["max_tokens"] > context:
            return await JSONResponse({"error": {"message": f"vLLM would refuse {wrong}"}}, 400)(
                scope, receive, send
            )
        if "prompt_logprobs" in body:
            return await JSONResponse(await _prompt_logprobs(engine, body["prompt"]))(scope, receive, send)
        unread = [{"type": "http.request", "body": data}]

        async def replay():
            return unread.pop() if unread else await receive()

        return await app(scope, replay, send)

    return strict


def main():
    given = vllm_facts.parse_arguments(sys.argv[1:])
    print(
        f"vLLM's stand-in: {' '.join(sys.argv[1:])}, on GPUs {os.environ.get('CUDA_VISIBLE_DEVICES')}",
        flush=True,
    )
    if not os.path.exists(f"{given.model_tag}/config.json"):  # noqa: PTH110
        sys.exit(f"There is no model in {given.model_tag}")

    import uvicorn

    from greenroom.serving.http.app import create_app
    from greenroom.serving.loading import load_service
    from greenroom.serving.spec import ServiceSpec

    spec = ServiceSpec(
        model_name=given.served_model_name,
        model_path=given.model_tag,
        generation={"best_of": 1},
        device="cpu",
    )
    service = load_service(spec)
    app = _as_strict_as_vllm(
        create_app(service, os.environ.get("VLLM_API_KEY")), service.engine, given.max_model_len
    )
    uvicorn.run(app, host=given.host, port=given.port, lifespan="off", log_level="warning")


if __name__ == "__main__":
    main()
