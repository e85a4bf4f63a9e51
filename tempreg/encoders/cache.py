"""Embeddings on disk, a file for each period and encoder, so that no period is encoded twice."""

import hashlib
import json
import os
import tempfile
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open
from safetensors.numpy import load_file, save_file

from tempreg.data.rows import DIGEST, PeriodData
from tempreg.encoders import Encoder
from tempreg.encoders.encoder import encode_periods
from tempreg.errors import TempregError
from tempreg.settings.encoder import EncoderOptions

_ENTRIES = "[0-9a-f]" * 32 + ".safetensors"
"""Nothing else in the directory is ours to delete."""


class FeatureCache:
    """Encodes periods, and remembers the result by their content and the encoder.

    Parameters
    ----------
    encoder
        Loaded only if some period is not in the cache.
    directory
        By default ``$TEMPREG_CACHE``, else ``tempreg`` in the user's cache directory.
    """

    def __init__(self, encoder: Encoder, directory: str | Path | None = None) -> None:
        self._encoder = encoder
        self._directory = _get_features_directory(directory)

    def encode(self, data: PeriodData) -> PeriodData:
        """Return what `encode_period` would, from disk if it is there."""
        (encoded,) = self.encode_all([data])
        return encoded

    def encode_all(self, periods: Iterable[PeriodData]) -> Iterator[PeriodData]:
        """Yield each period encoded, in order. The runtime's engine encodes what is not on disk."""
        pending_entries: deque[tuple[Path | None, int]] = deque()

        def looked_up() -> Iterator[PeriodData]:
            for data, path in map(self._look_up, periods):
                pending_entries.append((path, data.features.numbers.shape[1]))
                yield data

        for data in encode_periods(looked_up(), self._encoder):
            path, other_columns = pending_entries.popleft()
            if path:
                self._store_entry(data, data.features.numbers.shape[1] - other_columns, path)
            yield data

    def _look_up(self, data: PeriodData) -> tuple[PeriodData, Path | None]:
        """Return the period encoded, or else as it is, with the file that it lacks."""
        if data.features.texts is None or not len(data):
            return data, None
        path = self._path(
            data.features.texts.tolist(), data.contents, self._encoder.get_source_groups(data)
        )
        try:
            embeddings = load_file(path)["embeddings"]
        except OSError, SafetensorError:  # Absent or cut short.
            return data, path
        return replace(data, features=data.features.with_embeddings(embeddings)), None

    def _path(
        self, texts: list[str], contents: NDArray[np.void], groups: NDArray[np.int32]
    ) -> Path:
        encoding = self._encoder.options
        # The revision identifies the model's files, under whichever name.
        settings = [
            getattr(encoding, name) for name in EncoderOptions.model_fields if name != "encoder"
        ]
        named = [*settings, self._encoder.runtime.precision, texts]
        if (groups != groups[0]).any():  # Then the batches are other ones.
            named.append(groups.tolist())
        key = hashlib.sha256(json.dumps(named).encode() + contents.tobytes()).hexdigest()
        return self._directory / f"{key[:32]}.safetensors"

    def _store_entry(self, data: PeriodData, width: int, path: Path) -> None:
        """Write the leading `width` numbers, which are the texts' embeddings."""
        embeddings = np.ascontiguousarray(data.features.numbers[:, :width])
        arrays: dict[str, NDArray[np.generic]] = {
            "embeddings": embeddings,
            "contents": np.frombuffer(data.contents.tobytes(), np.uint8),
        }
        if (data.ids != data.digests).all():  # Every row has an id.
            arrays["ids"] = np.frombuffer(data.ids.tobytes(), np.uint8)
        try:
            self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=self._directory) as staging:
                staged = Path(staging, path.name)
                save_file(arrays, staged)
                staged.replace(path)
        except (OSError, SafetensorError) as error:
            raise TempregError(
                f"Cannot write the feature cache: {error}. Set TEMPREG_CACHE to another directory."
            ) from error


def evict_entries(
    contents: NDArray[np.void],
    directory: str | Path | None = None,
    *,
    ids: NDArray[np.void] | None = None,
    has_unknown_contents: bool = False,
) -> int:
    """Delete every entry, by any encoder, that may hold one of some rows. Return their number.

    Parameters
    ----------
    contents, ids
        The rows' `PeriodData.contents` and `PeriodData.ids`.
    directory
        As for `FeatureCache`.
    has_unknown_contents
        Whether some rows are known only by their ids. Entries without ids are then deleted too.
    """
    digests = {"contents": set(contents.tolist()), "ids": set(() if ids is None else ids.tolist())}

    def may_hold_rows(path: Path) -> bool:
        try:
            with safe_open(path, "numpy") as entry:
                columns = digests.keys() & entry.keys()
                return (has_unknown_contents and "ids" not in columns) or any(
                    digests[name].intersection(entry.get_tensor(name).view(DIGEST).tolist())
                    for name in columns
                )
        except OSError, SafetensorError:  # Left by an interrupted write, or just deleted.
            return True

    entries = list(filter(may_hold_rows, _get_features_directory(directory).rglob(_ENTRIES)))
    for path in entries:
        path.unlink(missing_ok=True)
    return len(entries)


def _get_features_directory(directory: str | Path | None) -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tempreg")
    return Path(directory or os.environ.get("TEMPREG_CACHE") or default).expanduser() / "features"
