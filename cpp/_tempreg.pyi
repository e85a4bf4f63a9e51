from typing import Any

import numpy as np
from numpy.typing import NDArray

MAX_HEADS: int
MAX_LABEL: int
MAX_LAG: int
WIDTH_UNIT: int

def list_instruction_sets() -> list[str]: ...
def use_instruction_set(name: str, /) -> None: ...
def certify(
    votes: NDArray[np.integer[Any]],
    first_row: int,
    class_count: int | None,
    near: NDArray[np.bool_] | None,
    timeline: tuple[int, int, int, int, int],
    thread_count: int,
    outputs: list[NDArray[np.int32]],
    /,
) -> None: ...
def bound_scores(
    scores: NDArray[np.floating[Any]],
    near: NDArray[np.bool_] | None,
    timeline: tuple[int, int, int, int, int],
    threat: tuple[int, int, int],
    thread_count: int,
    score: NDArray[np.float64],
    low: NDArray[np.float64],
    high: NDArray[np.float64],
    /,
) -> None: ...
def mark_changeable(
    votes: NDArray[np.integer[Any]],
    first_row: int,
    class_count: int | None,
    near: NDArray[np.bool_] | None,
    lost: NDArray[np.bool_],
    thread_count: int,
    changed: NDArray[np.bool_],
    /,
) -> None: ...
def find_cheapest_attack(
    votes: NDArray[np.integer[Any]],
    winner: int,
    class_count: int | None,
    group_count: int,
    near: NDArray[np.bool_] | None,
    /,
) -> tuple[int, int, int | None]: ...
def mark_near(
    distances: NDArray[np.floating[Any]],
    thresholds: NDArray[np.floating[Any]],
    thread_count: int,
    near: NDArray[np.bool_],
    /,
) -> None: ...
def mark_trusted(
    distances: NDArray[np.floating[Any]],
    thresholds: NDArray[np.floating[Any]],
    thread_count: int,
    trusted: NDArray[np.bool_],
    /,
) -> None: ...
def score_sources(
    distances: NDArray[np.floating[Any]], thread_count: int, scores: NDArray[np.float64], /
) -> None: ...
def count_hits(
    local_scores: NDArray[np.floating[Any]],
    local_labels: NDArray[np.int32],
    other_scores: NDArray[np.floating[Any]],
    other_labels: NDArray[np.int32],
    label_counts: NDArray[np.int32],
    truth: NDArray[np.int32],
    strata: NDArray[np.int32],
    hits: NDArray[np.int32],
    /,
) -> None: ...

_Buffers = tuple[bytes, bytes, bytes]

class RegularRecordReader:
    line: int
    def __init__(
        self, separator: str, column_count: int, column_indices: list[int], first_line: int, /
    ) -> None: ...
    def read(self, text: bytes, start: int, is_rewritten: bool, /) -> int: ...
    def copy_buffers(self) -> tuple[list[_Buffers], bytes, bytes]: ...

class IntegerLinear:
    def __init__(self, weights: NDArray[Any], bias: NDArray[Any], /) -> None: ...
    def apply(
        self, values: NDArray[np.float32], use_gelu: bool, results: NDArray[np.float32], /
    ) -> None: ...

class Trees:
    def __init__(self, *arrays: NDArray[Any]) -> None: ...

def compute_tree_scores(
    head: Trees,
    numbers: NDArray[np.float32],
    keys: NDArray[np.uint64],
    scores: NDArray[np.float64],
    thread_count: int,
    /,
) -> None: ...
def compute_tree_votes(
    heads: list[Trees],
    numbers: NDArray[np.float32],
    keys: NDArray[np.uint64],
    votes: NDArray[np.int16],
    thread_count: int,
    /,
) -> None: ...
def compute_tree_probabilities(
    heads: list[Trees],
    numbers: NDArray[np.float32],
    keys: NDArray[np.uint64],
    scores: NDArray[np.float64],
    thread_count: int,
    /,
) -> None: ...
def compute_linear_probabilities(
    inputs: NDArray[np.floating[Any]],
    weights: NDArray[np.float64],
    log_odds: NDArray[np.float64],
    /,
) -> None: ...
def compute_argmax(
    label_counts: NDArray[np.int32],
    max_norms: NDArray[np.float64],
    weights: NDArray[np.floating[Any]],
    inputs: NDArray[np.floating[Any]],
    products: NDArray[np.floating[Any]],
    offsets: NDArray[np.floating[Any]],
    votes: NDArray[np.int16],
    /,
) -> None: ...
def compute_attention(
    projected: NDArray[Any],
    lengths: NDArray[np.int32],
    head_count: int,
    bias: NDArray[np.float32],
    attended: NDArray[Any],
    /,
) -> None: ...
def add_and_normalize(
    states: NDArray[np.float32],
    update: NDArray[Any],
    scale: NDArray[np.float32],
    shift: NDArray[np.float32],
    epsilon: float,
    /,
) -> None: ...
def digest_texts(texts: tuple[str, ...], digests: NDArray[np.uint8], /) -> None: ...
def digest_rows(rows: NDArray[np.uint8], digests: NDArray[np.uint8], /) -> None: ...
