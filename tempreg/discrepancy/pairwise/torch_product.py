"""Large products of complete numbers in torch, on the CPU or a GPU."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial

import torch

from tempreg.compute.device import use_deterministic_torch
from tempreg.compute.linear import Linear
from tempreg.data.features import Features
from tempreg.discrepancy.pairwise.scorers import Product, ProductFactory, merge_heads
from tempreg.heads.base import FloatArray
from tempreg.heads.linear.head import LinearHead
from tempreg.settings.runtime import RuntimeOptions


@contextmanager
def use_torch_products(column_count: int, runtime: RuntimeOptions) -> Iterator[ProductFactory]:
    """Yield a factory of single-threaded products of `column_count` columns on `runtime.device`."""
    with use_deterministic_torch(runtime.replace(threads=1)) as device:
        yield partial(_create_product, column_count, device)


def _create_product(
    column_count: int, device: torch.device, heads: Sequence[LinearHead]
) -> Product:
    merged = merge_heads(heads)
    weights, bias = (
        torch.tensor(array, dtype=torch.float32, device=device).contiguous()
        for array in (merged.weights[:column_count].T, merged.bias)
    )
    layer = Linear(weights, bias)

    def compute_scores(features: Features) -> FloatArray:
        torch.get_num_threads()  # Until this call, oneDNN uses every core in a new thread.
        return layer(torch.from_numpy(features.numbers).to(device)).cpu().numpy()

    return compute_scores
