"""The trained models that the quantizer is measured on."""

from pathlib import Path

from huggingface_hub import snapshot_download

SMOL_135M = "HuggingFaceTB/SmolLM2-135M-Instruct"


def download(repo: str) -> Path:
    return Path(snapshot_download(repo, allow_patterns=["*.json", "*.txt", "model.safetensors"]))
