"""Choosing where tensors live."""

import os
import re
from pathlib import Path

import torch

from greenroom.errors import BadInputError
from greenroom.system import nvidia


def choose_device(requested: str = "auto") -> torch.device:
    """`auto` is CUDA where there is one, and else the CPU."""
    # On an H100 torch prefers cuDNN's attention, which builds a plan for each new length: so for every token.
    torch.backends.cuda.enable_cudnn_sdp(False)
    if requested == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if not re.fullmatch(r"cpu|cuda(:\d+)?", requested):
        raise BadInputError(f"Unknown device {requested!r}. Use auto, cpu, cuda or cuda:N.")
    device = torch.device(requested)
    if device.type == "cuda":
        try:
            # Counting GPUs succeeds with a driver that is too old, and with a GPU that torch has no kernels for.
            torch.ones(1, device=device).item()
        except (AssertionError, RuntimeError) as error:
            said = str(error).strip().partition("\n")[0].partition(". ")[0].rstrip(".")
            raise BadInputError(
                f"torch {torch.__version__} cannot use the device {requested}: {said}. {_cuda_advice(said)} "
                f"Use the device {'auto or cpu' if device.index else 'cpu'} to do without it."
            ) from None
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


def _cuda_advice(said: str) -> str:
    if not torch.backends.cuda.is_built():
        return "Install a CUDA build of torch."
    folder = nvidia.GKE_LIBRARIES
    if Path(folder, "libcuda.so.1").exists() and not nvidia.has_gke_libraries(
        os.environ.get("LD_LIBRARY_PATH", "")
    ):
        return f"The driver is in {folder}: add that to LD_LIBRARY_PATH."
    if "driver" in said:
        return f"CUDA 13 needs version {nvidia.LEAST_DRIVER} or later of NVIDIA's driver."
    return "See what nvidia-smi says of that GPU."
