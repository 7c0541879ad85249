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


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{device} ({torch.cuda.get_device_name(device)})"
    return "cpu" if torch.cuda.is_available() else "cpu, as torch sees no GPU"
