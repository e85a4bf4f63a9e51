"""Device selection, and the torch settings under which results are reproducible."""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial

import torch

from tempreg.errors import InputError
from tempreg.settings.runtime import RuntimeOptions

_ONLY_DETERMINISTIC = 2


def choose_device(runtime: RuntimeOptions) -> torch.device:
    """Return the device that `runtime` names. ``auto`` is the GPU, if there is one that works."""
    if runtime.device == "auto":
        is_usable = torch.cuda.is_available() and not _probe_gpu("cuda")
        return torch.device("cuda" if is_usable else "cpu")
    device = torch.device(runtime.device)
    if device.type == "cuda" and (device.index or 0) >= (device_count := torch.cuda.device_count()):
        raise InputError(
            f"--device {runtime.device}: torch {torch.__version__} sees {device_count} CUDA "
            "devices. Use --device auto, or check the driver and that torch is a CUDA build."
        )
    if device.type == "cuda" and (failure := _probe_gpu(runtime.device)):
        raise InputError(
            f"--device {runtime.device}: torch {torch.__version__} cannot compute on this GPU "
            f"({failure}). Use --device cpu, or install a build of torch that supports the card."
        )
    return device


@cache
def _probe_gpu(gpu: str) -> str | None:
    """Run one kernel on `gpu`, and return its error: torch may not support a visible card."""
    try:
        torch.ones(1, device=gpu).add_(1).item()
    except RuntimeError as error:
        return str(error).partition("\n")[0]
    return None


@contextmanager
def use_deterministic_torch(runtime: RuntimeOptions) -> Iterator[torch.device]:
    """Yield the device, with `runtime`'s threads and exact, repeatable arithmetic.

    The caller's torch settings have no effect inside the block, and are restored after it.
    """
    device = choose_device(runtime)
    with ExitStack() as restore:
        restore.enter_context(_process_settings.hold(device))
        thread_count = torch.get_num_threads()
        _override_setting(
            restore, torch.set_num_threads, thread_count, runtime.threads or thread_count
        )
        if torch.is_autocast_enabled(device.type):
            restore.enter_context(torch.autocast(device.type, enabled=False))
        yield device


def get_half_dtype(device: torch.device) -> torch.dtype | None:
    """Return the 16-bit type that `device` multiplies natively, if it has one."""
    if device.type == "cuda":
        is_native = torch.cuda.get_device_capability(device) >= (8, 0)
        return torch.bfloat16 if is_native else torch.float16
    capabilities = torch.cpu.get_capabilities()
    is_native = any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))
    return torch.bfloat16 if is_native and torch.backends.mkldnn.is_available() else None


class _ProcessSettings:
    """The settings that all threads share. The last thread to leave restores them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._holder_count = 0
        self._restore = ExitStack()

    @contextmanager
    def hold(self, device: torch.device) -> Iterator[None]:
        with self._lock:
            self._apply(device.type == "cuda")
            self._holder_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._holder_count -= 1
                if not self._holder_count:
                    self._restore.close()

    def _apply(self, is_cuda: bool) -> None:
        restore = self._restore
        _override_setting(
            restore, torch.set_default_dtype, torch.get_default_dtype(), torch.float32
        )
        matmul = (torch.backends.cuda if is_cuda else torch.backends.mkldnn).matmul
        if (precision := matmul.fp32_precision) != "none":
            _override_setting(
                restore, partial(setattr, matmul, "fp32_precision"), precision, "ieee"
            )
        if is_cuda:
            mode = torch.get_deterministic_debug_mode()
            _override_setting(
                restore, torch.set_deterministic_debug_mode, mode, _ONLY_DETERMINISTIC
            )


def _override_setting[T](
    restore: ExitStack, set_value: Callable[[T], None], current: T, requested: T
) -> None:
    if current != requested:
        restore.callback(set_value, current)
        set_value(requested)


_process_settings = _ProcessSettings()
