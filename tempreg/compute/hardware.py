"""Hardware detection. Torch takes a second to import, so it is imported only for a GPU."""

import ctypes
from functools import cache
from pathlib import Path

import _tempreg

from tempreg.settings.runtime import RuntimeOptions


def get_gpu_name(runtime: RuntimeOptions) -> str | None:
    """Return the name of the GPU that `runtime` computes on, or None for the CPU."""
    if runtime.device == "cpu" or (runtime.device == "auto" and not _has_gpu_driver()):
        return None
    import torch

    from tempreg.compute.device import choose_device

    device = choose_device(runtime)
    return torch.cuda.get_device_name(device) if device.type == "cuda" else None


def is_int16_fastest() -> bool:
    """Whether 16-bit integers are the fastest numbers that this processor multiplies."""
    return _tempreg.list_instruction_sets()[-1] == "avx2"


@cache
def _has_gpu_driver() -> bool:
    """Look for NVIDIA's driver as CUDA does, and for AMD's, whose cards torch also calls cuda."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return any(Path(device).exists() for device in ("/dev/kfd", "/dev/dxg"))
    return True
