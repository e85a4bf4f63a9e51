"""The public interface of the encoders."""

import shutil
import threading
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property, lru_cache, partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from tempreg.compute.parallel import map_distributed
from tempreg.data.features import Features
from tempreg.data.groups import get_source_groups, split_rows_by_group
from tempreg.data.rows import PeriodData
from tempreg.encoders.pinning import find_model_directory, list_model_files, pin
from tempreg.settings.dataset import DatasetSchema
from tempreg.settings.encoder import EncoderOptions
from tempreg.settings.recipe import Recipe
from tempreg.settings.runtime import RuntimeOptions

if TYPE_CHECKING:
    from tempreg.encoders.embedder import Embedder

_SAMPLE_PERIOD_COUNT = 4
_SAMPLE_ROW_COUNT = 100
_MAX_UNKNOWN_SHARE = 0.15


class Encoder:
    """A text model that loads when it is first needed. Threads may share one.

    Parameters
    ----------
    options
        Which model. It is pinned on first use, unless it already is. If this is a recipe with
        source groups, each group's rows are encoded by themselves.
    runtime
        Where it runs.
    directory
        A copy made by `save`, to load in place of the hub's or the original directory.
    """

    def __init__(
        self, options: EncoderOptions, runtime: RuntimeOptions, directory: str | Path | None = None
    ) -> None:
        self.runtime = runtime
        self._requested_options = options
        self._group_schema = DatasetSchema.from_options(
            {"source_groups": getattr(options, "source_groups", None)}
        )
        self._bundle_directory = directory
        self._lock = threading.Lock()

    @cached_property
    def options(self) -> EncoderOptions:
        """The settings, pinned."""
        return pin(self._requested_options)

    def encode(self, features: Features) -> Features:
        """Replace texts by their embeddings. Features without texts pass through."""
        if features.texts is None:
            return features
        with self._lock:
            embedder = self._embedder
        return features.with_embeddings(embedder.embed(features.texts.tolist()))

    def describe_unknown_tokens(self, periods: Iterable[PeriodData]) -> tuple[str, ...]:
        """Return a note if much of a sample of the texts in `periods` is outside the vocabulary."""
        # Rows are sorted by digest, so the leading ones are a uniform sample.
        samples = (data.features.texts for data in islice(periods, _SAMPLE_PERIOD_COUNT))
        texts = [t for sample in samples if sample is not None for t in sample[:_SAMPLE_ROW_COUNT]]
        if not texts:
            return ()
        with self._lock:
            embedder = self._embedder
        if (share := embedder.measure_unknown_share(texts)) <= _MAX_UNKNOWN_SHARE:
            return ()
        return (
            f"{share:.0%} of the tokens in a sample of the texts are not in the vocabulary of "
            f"{self.options.encoder}, so the heads cannot tell them apart. Choose an --encoder "
            "for their language, such as "
            "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2.",
        )

    def get_source_groups(self, data: PeriodData) -> NDArray[np.int32]:
        """Return each row's source group. Rows of different groups never share a batch."""
        return get_source_groups(data.sources, self._group_schema)

    def save(self, directory: str | Path) -> None:
        """Copy the model's files to `directory`, for hosts that reach no hub."""
        for name in list_model_files(self._directory):
            target = Path(directory, name)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(self._directory / name, target)

    def __reduce__(self) -> tuple[Any, ...]:
        # Pinning fetches the model, which a recipe without text never needs.
        is_unused = (
            isinstance(self._requested_options, DatasetSchema) and not self._requested_options.text
        )
        encoder_options = self._requested_options if is_unused else self.options
        # A bundle exists only on this host, and perhaps only while its deployment is being loaded.
        options = (
            EncoderOptions.from_options(dict(encoder_options)).get_explicit_options()
            | self._group_schema.get_explicit_options()
        )
        return _get_shared_encoder, (Recipe.from_options(options), self.runtime)

    @cached_property
    def _directory(self) -> Path:
        return (
            Path(self._bundle_directory)
            if self._bundle_directory
            else find_model_directory(self.options)
        )

    @cached_property
    def _embedder(self) -> Embedder:
        from tempreg.encoders.embedder import Embedder

        return Embedder(self._directory, self.options, self.runtime)


@lru_cache(maxsize=1)
def _get_shared_encoder(options: EncoderOptions, runtime: RuntimeOptions) -> Encoder:
    """Unpickle, so that a worker loads the model once, however many tasks bring it along."""
    return Encoder(options, runtime)


def encode_period(data: PeriodData, encoder: Encoder) -> PeriodData:
    """Embed one period's texts.

    A batch holds one period's texts of one source group, so no bit depends on any others.
    """
    if data.features.texts is None:
        return data
    groups = list(split_rows_by_group(encoder.get_source_groups(data)).values())
    if len(groups) < 2:
        return replace(data, features=encoder.encode(data.features))
    encoded = Features.join([encoder.encode(data.features.take(rows)) for rows in groups])
    return replace(data, features=encoded.take(np.concatenate(groups).argsort()))


def encode_periods(periods: Iterable[PeriodData], encoder: Encoder) -> Iterator[PeriodData]:
    """Yield `encode_period` of each period."""
    return map_distributed(partial(encode_period, encoder=encoder), periods, encoder.runtime)
