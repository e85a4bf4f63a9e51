import itertools
import threading
from contextlib import ExitStack
from functools import partial

import pytest
import torch

from tempreg.compute import device, hardware
from tempreg.compute.device import choose_device, use_deterministic_torch
from tempreg.compute.parallel import get_thread_count, map_local
from tempreg.errors import InputError
from tempreg.settings.runtime import RuntimeOptions


def test_a_missing_gpu_is_a_clear_error():
    with pytest.raises(InputError, match="Use --device auto"):
        choose_device(RuntimeOptions(device=f"cuda:{torch.cuda.device_count()}"))
    assert (choose_device(RuntimeOptions()).type == "cuda") == torch.cuda.is_available()


@pytest.mark.parametrize("name", ["gpu", "cuda:", "cuda:01", "meta", ""])
def test_other_devices_are_refused(name):
    with pytest.raises(InputError, match="use auto, cpu, cuda or cuda:N"):
        RuntimeOptions.from_options({"device": name})


def test_callers_torch_settings_are_overridden_and_restored(request):
    values = torch.linspace(0, 1, 64 * 64).reshape(64, 64)
    expected = values @ values
    threads = torch.get_num_threads()
    matmul = torch.backends.mkldnn.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "bf16"
    with torch.autocast("cpu"):
        with use_deterministic_torch(RuntimeOptions(device="cpu", threads=threads + 1)):
            assert torch.get_num_threads() == threads + 1
            torch.testing.assert_close(values @ values, expected)
        assert torch.is_autocast_enabled("cpu")
    assert torch.get_num_threads() == threads
    assert matmul.fp32_precision == "bf16"

    with ExitStack() as second:
        with use_deterministic_torch(RuntimeOptions(device="cpu")):
            second.enter_context(use_deterministic_torch(RuntimeOptions(device="cpu")))
        assert matmul.fp32_precision == "ieee"
    assert matmul.fp32_precision == "bf16"


def test_parallel_map_is_ordered_and_has_bounded_lookahead():
    both = threading.Barrier(2, timeout=30)
    items = itertools.count()

    def work(item):
        if item < 2:
            both.wait()
        return -item

    results = map_local(work, items, RuntimeOptions(device="cpu", threads=2))
    assert list(itertools.islice(results, 5)) == [0, -1, -2, -3, -4]
    assert next(items) < 10
    results.close()


def test_auto_device_skips_unsupported_gpu(monkeypatch, request):
    def no_kernel(*_, **__):
        raise RuntimeError("CUDA error: no kernel image is available for execution on the device")

    request.addfinalizer(device._probe_gpu.cache_clear)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", no_kernel)
    assert choose_device(RuntimeOptions()).type == "cpu"
    with pytest.raises(InputError, match=r"no kernel image.*--device cpu"):
        choose_device(RuntimeOptions(device="cuda"))


def test_torch_is_queried_only_with_gpu_driver(monkeypatch):
    monkeypatch.setattr(device, "choose_device", lambda _: torch.device("cuda"))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "a card")
    monkeypatch.setattr(hardware, "_has_gpu_driver", lambda: False)
    assert hardware.get_gpu_name(RuntimeOptions()) is None
    assert hardware.get_gpu_name(RuntimeOptions(device="cuda")) == "a card"
    monkeypatch.setattr(hardware, "_has_gpu_driver", lambda: True)
    assert hardware.get_gpu_name(RuntimeOptions()) == "a card"
    assert hardware.get_gpu_name(RuntimeOptions(device="cpu")) is None


@pytest.mark.parametrize(("variable", "cores"), [("1", 1), ("", 4), ("0", 4), ("9", 4), ("2,1", 4)])
def test_the_default_is_every_core_unless_the_environment_lowers_it(monkeypatch, variable, cores):
    monkeypatch.setattr("os.process_cpu_count", lambda: 4)
    monkeypatch.setenv("OMP_NUM_THREADS", variable)
    assert (get_thread_count(RuntimeOptions()), get_thread_count(RuntimeOptions(threads=7))) == (
        cores,
        7,
    )
