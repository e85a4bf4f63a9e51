"""Compare a device with the CPU in full precision. It needs neither MLflow nor a model hub."""

import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Unpack

import numpy as np
from pydantic import BaseModel

from tempreg.compute.hardware import get_gpu_name
from tempreg.data.dataset import read_dataset
from tempreg.data.features import Features
from tempreg.data.rows import PeriodData
from tempreg.discrepancy.pairwise.torch_product import use_torch_products
from tempreg.encoders import Encoder, encode_period, pin
from tempreg.encoders.synthetic_model import save_synthetic_model
from tempreg.ensemble.fitting import fit_heads
from tempreg.errors import IntegrityError
from tempreg.evaluation.attack.poisoning import (
    AttackGoal,
    flood_target_label,
    insert_backdoor,
    invent_label,
)
from tempreg.evaluation.tickets import generate_tickets
from tempreg.heads.base import FloatArray, Head, compute_votes
from tempreg.heads.linear.head import LinearHead
from tempreg.result import Result
from tempreg.settings.commands import document_options, validate_options
from tempreg.settings.evaluation import DeviceCheckOptions
from tempreg.settings.keywords import CheckDeviceKeywords
from tempreg.settings.recipe import Recipe
from tempreg.settings.runtime import RuntimeOptions

MIN_COSINE = 0.999
MIN_AGREEMENT = 0.99
_LEARNERS = ("lda", "logistic", "adamw")


class DeviceComparison(BaseModel, frozen=True):
    """One comparison. `value` is a cosine or a fraction, and must be at least `least`."""

    name: str
    value: float
    least: float
    seconds: tuple[float, ...] = ()
    """On the device and on the CPU in full precision, if it was timed."""


class DeviceCheckResult(Result):
    """Whether the device's results match the CPU's, and how long both take."""

    gpu: str | None
    checks: list[DeviceComparison]

    @property
    def ok(self) -> bool:
        """Whether every check passed."""
        return all(check.value >= check.least for check in self.checks)

    def summary(self) -> str:
        """List the checks, each with the device's time and the reference's."""
        device = self.gpu or "No GPU is in use. The CPU's fast path"
        lines = [f"{device}, against the CPU in full precision:"]
        for check in self.checks:
            verdict = "ok" if check.value >= check.least else "FAILED"
            value = f"{check.value:.5f} (at least {check.least:g})"
            times = " against ".join(f"{seconds:.3f} s" for seconds in check.seconds)
            lines.append(f"{verdict:7}{check.name:38}{value:26}{times}".rstrip())
        return "\n".join(lines)


@document_options("check-device")
def check_device(**options: Unpack[CheckDeviceKeywords]) -> DeviceCheckResult:
    """Check a GPU against the CPU, check locality on it, and time both.

    Parameters
    ----------
    **options
        See docs/options.md, or ``help()`` on this function, which lists each one.

    Examples
    --------
    >>> tempreg.check_device(device="cuda")
    """
    validate_options("check-device", options)
    runtime = RuntimeOptions.from_options(options)
    gpu = get_gpu_name(runtime)
    tickets = generate_tickets(3, DeviceCheckOptions.from_options(options).rows)
    with TemporaryDirectory() as directory:
        save_synthetic_model(Path(directory), tickets.text)
        requested = Recipe(text=("text",), label="team", time="date", encoder=directory)
        dataset = read_dataset(tickets, pin(requested))
        periods = [dataset[period] for period in dataset.counts]
        checks = list(_run_checks(periods, dataset.schema, runtime))
    return DeviceCheckResult(gpu=gpu, checks=checks)


def _run_checks(
    periods: list[PeriodData], recipe: Recipe, device: RuntimeOptions
) -> Iterator[DeviceComparison]:
    reference = RuntimeOptions(device="cpu", precision="full", threads=device.threads)
    compare = partial(_compare_runtimes, device, reference)
    encoders = {runtime: Encoder(recipe, runtime) for runtime in (device, reference)}
    encoded = [encode_period(data, encoders[device]) for data in periods]
    test_features = encoded[-1].features

    def encode_features(runtime: RuntimeOptions) -> FloatArray:
        return encoders[runtime].encode(periods[0].features).numbers

    yield compare("encoding: least cosine", encode_features, _compute_min_cosine, MIN_COSINE)

    # The other periods are poisoned and go first, as they might in an update.
    goal = AttackGoal(periods[0].labels.names[0], flood_factor=2)
    poisoned = [
        invent_label(flood_target_label(insert_backdoor(data, goal), goal), goal)
        for data in periods[1:]
    ]
    attacked = [encode_period(data, encoders[device]) for data in (*poisoned, periods[0])]
    for learner in _LEARNERS:
        fit = partial(_fit_required_heads, recipe.replace(learner=learner))
        heads = fit(encoded, device)
        yield _check_locality(learner, heads[0], fit(attacked, device)[-1])
        agreement = partial(_compute_agreement, test_features)
        yield compare(f"{learner}: equal votes", partial(fit, encoded), agreement, MIN_AGREEMENT)

    # Only a detector's trees can be grown on a GPU, which samples other columns than the CPU.
    fit = partial(_fit_required_heads, recipe.replace(learner="trees", positive=goal.target))
    yield _check_locality("trees", fit(encoded[:1], device)[0], fit(attacked[-2:], device)[-1])

    all_features = Features.join([data.features for data in attacked])
    vote = partial(compute_votes, heads, all_features)
    yield compare("voting: equal votes", vote, lambda a, b: float(np.mean(a == b)), 1)

    def compute_products(runtime: RuntimeOptions) -> FloatArray:
        with use_torch_products(test_features.numbers.shape[1], runtime) as multiplier:
            return multiplier([h for h in heads if isinstance(h, LinearHead)])(test_features)

    yield compare(
        "discrepancy's products: least cosine", compute_products, _compute_min_cosine, MIN_COSINE
    )


def _check_locality(learner: str, clean: Head, attacked: Head) -> DeviceComparison:
    is_identical = clean.digest == attacked.digest
    return DeviceComparison(name=f"{learner}: locality, bit for bit", value=is_identical, least=1)


def _compare_runtimes[T](
    device: RuntimeOptions,
    reference: RuntimeOptions,
    name: str,
    compute: Callable[[RuntimeOptions], T],
    compute_similarity: Callable[[T, T], float],
    minimum: float,
) -> DeviceComparison:
    results = []
    seconds = []
    for runtime in (device, reference):
        compute(runtime)  # A warm-up call excludes loading and compilation from the time.
        start = time.perf_counter()
        results.append(compute(runtime))
        seconds.append(time.perf_counter() - start)
    return DeviceComparison(
        name=name, value=compute_similarity(*results), least=minimum, seconds=tuple(seconds)
    )


def _fit_required_heads(
    recipe: Recipe, periods: list[PeriodData], runtime: RuntimeOptions
) -> list[Head]:
    fits = list(fit_heads(([data] for data in periods), recipe, runtime))
    if reason := next((fit.reason for fit in fits if fit.head is None), None):
        raise IntegrityError(f"A head abstained on --device {runtime.device}: {reason}.")
    return [fit.head for fit in fits if fit.head]


def _compute_min_cosine(actual: FloatArray, expected: FloatArray) -> float:
    first, second = (rows / np.linalg.norm(rows, axis=1)[:, None] for rows in (actual, expected))
    return float((first * second).sum(axis=1).min())


def _compute_agreement(features: Features, actual: list[Head], expected: list[Head]) -> float:
    return float((compute_votes(actual, features) == compute_votes(expected, features)).mean())
