"""Choosing where tensors live."""

import re

import torch

from greenroom.errors import BadInputError


def choose_device(requested: str = "auto") -> torch.device:
    """`auto` is CUDA where there is one, and else the CPU."""
    if requested == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if not re.fullmatch(r"cpu|cuda(:\d+)?", requested):
        raise BadInputError(f"Unknown device {requested!r}. Use auto, cpu, cuda or cuda:N.")
    device = torch.device(requested)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        raise BadInputError(
            f"The device {requested} was asked for, but torch {torch.__version__} sees "
            f"{torch.cuda.device_count()} GPUs. Use the device auto or cpu, or check the driver "
            "and that torch is a CUDA build."
        )
    return device


def fastest_dtype(device: torch.device) -> torch.dtype:
    """bfloat16 where the hardware multiplies it, several times as fast as float32. Emulated, it is slower."""
    if device.type == "cuda":
        native = torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        native = any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16", "bf16")))
    return torch.bfloat16 if native else torch.float32


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    return "cpu" if torch.cuda.is_available() else "cpu, as torch sees no GPU"
