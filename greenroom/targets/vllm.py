"""How vLLM is started, on a cluster and on a GPU box alike."""

from collections.abc import Sequence

from greenroom.targets.footprint import Footprint

# tests/support/vllm_facts.py has what was checked in this version's source.
VERSION = "0.35.0"
IMAGE = f"vllm/vllm-openai:v{VERSION}"
ENVIRONMENT = {"VLLM_NO_USAGE_STATS": "1"}
# With an engine that batches on a GPU, a service holds more requests than the embedded one could.
MAX_REQUESTS = 256


def arguments(
    folder: str, name: str, port: int, footprint: Footprint, gpus: int, extra: Sequence[str]
) -> list[str]:
    """The quantization is read from the folder's config.json. Of a repeated flag, the last counts."""
    return [
        "serve",
        folder,
        # Only the front talks to it.
        "--host=127.0.0.1",
        f"--port={port}",
        f"--served-model-name={name}",
        # Or the repo's generation_config.json silently replaces our sampling defaults.
        "--generation-config=vllm",
        f"--max-model-len={footprint.context}",
        f"--tensor-parallel-size={gpus}",
        "--disable-uvicorn-access-log",
        *extra,
    ]
