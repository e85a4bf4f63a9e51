"""Time the certifier, with a copy of the input, NumPy and Numba as baselines.

Without --peers this takes under a minute and 2 GB of memory. It times three shapes of votes,
source groups and scores: on one thread by CPU time, and on all cores by wall time. With --peers it
also prints the other tables, which need 6 GB of memory and 2.4 GB of disk. Numba computes three
outputs; the certifier all four. Each time is the minimum of several runs.
"""

import argparse
import runpy
import subprocess
import sys
import tempfile
import time
import timeit
import tracemalloc
from functools import partial
from pathlib import Path

import _tempreg
import numpy as np

from tempreg.certifier import certify, certify_scores, could_change, trust_set

THREAD_MODES = "one thread", "all cores"
WIDEST_INSTRUCTION_SET = _tempreg.list_instruction_sets()[-1]
MAX_GENERATED_VOTES = 12_000_000
"""The maximum number of generated votes. Larger inputs repeat them."""

MAPPED_SCRIPT = """
import re, sys, time
import numpy as np
from tempreg.certifier import certify

def read_memory_bytes(field):
    return 1024 * int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1])

votes = np.load(sys.argv[1], mmap_mode="r")[: int(sys.argv[2])]
initial_bytes = read_memory_bytes("VmRSS")
times = []
for _ in range(3):
    start = time.perf_counter()
    output_bytes = sum(column.nbytes for column in certify(votes, 41))
    times.append(time.perf_counter() - start)
print(min(times), read_memory_bytes("VmHWM") - initial_bytes - output_bytes)
"""


def measure_seconds(function, repeat=5, number=1, timer=time.perf_counter):
    return min(timeit.repeat(function, timer=timer, repeat=repeat, number=number)) / number


def print_row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def print_header(*cells):
    print()
    print_row(*cells)
    print_row(*["---"] * (len(cells) + "".join(cells).count("|")))


def measure_thread_modes(call):
    """Return the CPU time on one thread, and the wall time on all cores."""
    cpu_time = measure_seconds(partial(call, threads=1), 3, timer=time.process_time)
    return cpu_time, measure_seconds(call, 3)


def generate_votes(row_count, head_count, class_count):
    """Return rows with a majority label each. Of the other votes, half go to a second label, a
    quarter to a third, and a quarter are random."""
    rng = np.random.default_rng(0)
    distinct_count = min(row_count, MAX_GENERATED_VOTES // head_count)
    dtype = np.int8 if class_count < 128 else np.int16
    minority_share = rng.beta(0.7, 1.6, (distinct_count, 1))
    draws = rng.random((distinct_count, head_count), np.float32)
    frequent_labels = rng.integers(0, class_count, (3, distinct_count, 1), dtype)
    random_labels = rng.integers(0, class_count, (distinct_count, head_count), dtype)
    votes = np.select(
        [draws >= minority_share * fraction for fraction in (1, 0.5, 0.25)],
        list(frequent_labels),
        random_labels,
    )
    return np.resize(votes, (row_count, head_count))


def benchmark_shapes(scale):
    noisy = dict(generate_patterns(int(20_000 * scale), 365, 1000))["newest 40% random"]
    cases = [
        ("24 heads, 41 classes", generate_votes(int(10_000_000 * scale), 24, 41), 41),
        ("1,200 heads, 10 classes", generate_votes(int(60_000 * scale), 1200, 10), 10),
        ("365 heads, newest 40% random", noisy, 1000),
    ]
    print_header("ns a row", "copy", *(f"tempreg, {mode}" for mode in THREAD_MODES))
    for name, votes, class_count in cases:
        copy_time = measure_seconds(votes.copy, 4, timer=time.process_time)
        times = copy_time, *measure_thread_modes(partial(certify, votes, class_count))
        print_row(name, *(f"{elapsed * 1e9 / len(votes):,.1f}" for elapsed in times))


def benchmark_source_groups(scale):
    print_header("41 classes", *(f"{mode}: ns a row | against plain" for mode in THREAD_MODES))
    for period_count, group_count in [(12, 9), (24, 5), (12, 3)]:
        head_count = period_count * group_count
        votes = generate_votes(int(MAX_GENERATED_VOTES * scale) // head_count, head_count, 41)
        ungrouped_times = np.array(measure_thread_modes(partial(certify, votes, 41)))
        for lost in range(3 if group_count == 9 else 1):
            call = partial(certify, votes, 41, groups=group_count, lost_sources=lost)
            cells = (
                f"{elapsed * 1e9 / len(votes):,.0f} | {elapsed / baseline:.1f}x"
                for elapsed, baseline in zip(
                    measure_thread_modes(call), ungrouped_times, strict=True
                )
            )
            print_row(
                f"{period_count} periods, {group_count} groups, `lost_sources={lost}`", *cells
            )


def compute_numpy_bounds(scores, earliness=0, duration=0, periods=0):
    """Sort once for each set of lost heads. At coverage 1, `periods` needs only the first sort."""
    head_count = scores.shape[1]
    median_index = (head_count - 1) // 2
    ordered = np.sort(scores, axis=1)
    low = ordered[:, median_index - periods]
    high = ordered[:, median_index + periods]
    losses = [slice(head_count - earliness, head_count)] if earliness else []
    losses += [slice(j, j + duration) for j in range(head_count - duration + 1)] if duration else []
    for lost in losses:
        clean = np.delete(scores, lost, axis=1)
        clean.sort(axis=1)
        low = np.minimum(low, clean[:, median_index - (earliness + duration)])
        high = np.maximum(high, clean[:, median_index])
    return ordered[:, median_index], low, high


def benchmark_score_bounds(scale):
    print_header("25 scores", "NumPy, ns a row", *(f"{mode} | speed-up" for mode in THREAD_MODES))
    for dtype in ["float32", "float64"]:
        scores = np.random.default_rng(0).random((int(1_000_000 * scale), 25), dtype)
        # NumPy is fastest on rows that fit in the CPU cache, so it is timed on a sample.
        sample = scores[:10_000]
        for threat in [{}, {"earliness": 6}, {"duration": 2}, {"periods": 2}]:
            numpy_call = partial(compute_numpy_bounds, sample, **threat)
            assert np.array_equal(certify_scores(sample, **threat), numpy_call())
            peers = {
                "".join(f"`{k}={v}`" for k, v in threat.items()) or "median by sorting": numpy_call
            }
            if not threat:
                peers["median by `nanmedian`"] = partial(np.nanmedian, sample, axis=1)
            call = partial(certify_scores, scores, **threat)
            tempreg_times = np.array(measure_thread_modes(call)) / len(scores)
            for name, peer in peers.items():
                peer_time = measure_seconds(peer, 3, timer=time.process_time) / len(sample)
                cells = (
                    f"{elapsed * 1e9:.0f} | {peer_time / elapsed:.1f}x" for elapsed in tempreg_times
                )
                print_row(f"{dtype}, {name}", f"{peer_time * 1e9:,.0f}", *cells)


def compare_with_numba(peers, name, votes, class_count, instruction_sets=(WIDEST_INSTRUCTION_SET,)):
    numba = partial(peers["certify_numba"], classes=class_count, coverage=1)
    sample = votes[:20_000]
    assert np.array_equal(certify(sample, class_count)[:3], numba(sample))
    per_row = 1e9 / len(votes)
    peer_time = measure_seconds(partial(numba, votes), 2)
    copy_time = measure_seconds(votes.copy, 3)
    for instruction_set in instruction_sets:
        _tempreg.use_instruction_set(instruction_set)
        tempreg_time = measure_seconds(partial(certify, votes, class_count))
        times = (f"{elapsed * per_row:,.1f}" for elapsed in (tempreg_time, peer_time, copy_time))
        print_row(
            name, f"{len(votes):,}", instruction_set, *times, f"{peer_time / tempreg_time:.1f}x"
        )
    _tempreg.use_instruction_set(WIDEST_INSTRUCTION_SET)


def generate_patterns(row_count, head_count, class_count):
    rng = np.random.default_rng(0)
    noise = rng.integers(
        0, class_count, (row_count, head_count), dtype=np.int8 if class_count < 128 else np.int16
    )
    position = np.arange(head_count)
    yield "unanimous", noise[:, :1].repeat(head_count, axis=1)
    yield "evenly split", rng.permuted(noise.take(position % 2, axis=1), axis=1)
    yield "uniformly random", noise
    yield "newest 40% random", np.where(position < 0.6 * head_count, noise[:, :1], noise)


def benchmark_patterns(peers, votes, scale):
    print_header("votes", "rows", "set", "tempreg, ns a row", "Numba", "copy", "speed-up")
    compare_with_numba(
        peers, "24 heads, 41 classes", votes, 41, _tempreg.list_instruction_sets()[::-1]
    )
    compare_with_numba(peers, "the same as int64", votes.astype(np.int64), 41)
    for row_count, head_count, class_count in [(200_000, 365, 1000), (60_000, 1200, 10)]:
        shaped_votes = generate_votes(int(row_count * scale), head_count, class_count)
        compare_with_numba(
            peers, f"{head_count:,} heads, {class_count:,} classes", shaped_votes, class_count
        )
    for row_count, head_count, class_count in [(2_000_000, 24, 41), (20_000, 365, 1000)]:
        for name, patterned in generate_patterns(int(row_count * scale), head_count, class_count):
            compare_with_numba(peers, f"{head_count} heads, {name}", patterned, class_count)


def benchmark_options(votes):
    # Slow drift, and two outlier periods.
    positions = np.linspace(0, 0.3, 24) + np.isin(range(24), [7, 8])
    filter_options = {"distances": abs(positions[:, None] - positions), "threshold": 0.2}
    calls = {
        "plain": certify,
        "coverage 3": partial(certify, coverage=3),
        "filtered": partial(certify, **filter_options),
        "one thread": partial(certify, threads=1),
        "`could_change`": partial(could_change, lost=np.arange(24) % 8 == 0),
    }
    print_header("24 heads, 41 classes", "ns a row", "against plain", "one row alone, µs")
    times = {
        name: measure_seconds(partial(call, votes, n_classes=41)) for name, call in calls.items()
    }
    for name, call in calls.items():
        single_row_time = measure_seconds(partial(call, votes[:1], n_classes=41), number=1000)
        relative = times[name] / times["plain"]
        print_row(
            name,
            f"{times[name] * 1e9 / len(votes):.1f}",
            f"{relative:.1f}x",
            f"{single_row_time * 1e6:.0f}",
        )


def compute_numpy_trust_set(distances, threshold):
    # NaN is unequal to itself, so one comparison makes both checks.
    symmetric = distances == distances.T
    np.fill_diagonal(symmetric, True)
    assert symmetric.all()
    return (
        np.count_nonzero(distances < threshold, axis=1) - (distances.diagonal() < threshold)
        >= len(distances) // 2
    )


def benchmark_trust_set(source_count):
    positions = np.random.default_rng(0).random(source_count, np.float32)
    distances = positions[:, None] - positions
    np.abs(distances, out=distances)
    tracemalloc.start()
    trusted = trust_set(distances, 0.3)
    _, allocated = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert np.array_equal(trusted, compute_numpy_trust_set(distances, 0.3))
    tempreg_time, peer_time = (
        measure_seconds(partial(call, distances, 0.3), 2)
        for call in (trust_set, compute_numpy_trust_set)
    )
    print_header("`trust_set`, float32", "tempreg, s", "NumPy", "copy", "speed-up", "arrays made")
    times = (
        f"{elapsed:.2f}"
        for elapsed in (tempreg_time, peer_time, measure_seconds(distances.copy, 2))
    )
    print_row(
        f"{source_count:,} sources",
        *times,
        f"{peer_time / tempreg_time:.1f}x",
        f"{allocated / 1e3:.0f} kB",
    )


def benchmark_memory_mapping(votes):
    print_header("memory-mapped rows", "seconds", "ns a row", "peak resident MB beyond the outputs")
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "votes.npy")
        stored = np.lib.format.open_memmap(path, "w+", votes.dtype, (10 * len(votes), 24))
        stored.reshape(10, -1, 24)[:] = votes
        stored.flush()
        for row_count in len(votes) * np.array([1, 3, 10]):
            command = [sys.executable, "-c", MAPPED_SCRIPT, path, str(row_count)]
            elapsed, extra_bytes = map(float, subprocess.check_output(command).split())
            print_row(
                f"{row_count:,}",
                f"{elapsed:.2f}",
                f"{elapsed * 1e9 / row_count:.1f}",
                f"{extra_bytes / 1e6:.0f}",
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", help="A file with certify_numba(votes, classes, coverage).")
    parser.add_argument("--scale", type=float, default=1, help="Shrink or grow every input.")
    arguments = parser.parse_args()
    benchmark_shapes(arguments.scale)
    benchmark_source_groups(arguments.scale)
    benchmark_score_bounds(arguments.scale)
    if arguments.peers is None:
        return
    peers = runpy.run_path(arguments.peers)
    votes = generate_votes(int(10_000_000 * arguments.scale), 24, 41)
    benchmark_patterns(peers, votes, arguments.scale)
    benchmark_options(votes)
    benchmark_trust_set(int(20_000 * arguments.scale**0.5))
    if sys.platform == "linux":
        benchmark_memory_mapping(votes)


if __name__ == "__main__":
    main()
