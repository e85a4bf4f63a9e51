"""One period's encoded rows as a safetensors file. Old files must always load."""

import json
import os

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save_file

from tempreg.data.categorical import CategoricalColumn
from tempreg.data.features import Features
from tempreg.data.period import Period
from tempreg.data.rows import DIGEST, PeriodData
from tempreg.errors import IntegrityError, TempregError

PERIOD_FORMAT_VERSION = 1

_DIGEST_COLUMNS = ("ids", "digests", "contents")


def save_period(data: PeriodData, path: str | os.PathLike[str]) -> None:
    """Write `data` to `path`. The same rows give the same bytes."""
    if data.features.texts is not None:
        raise ValueError("Raw text is never stored. Encode the period first.")
    description: dict[str, object] = {
        "format": PERIOD_FORMAT_VERSION,
        "unit": data.period.unit,
        "ordinal": data.period.ordinal,
        "embedded": data.features.embedded,
        "labels": [[name, data.labels.spellings[name]] for name in data.labels.names],
        "sources": [[name, data.sources.spellings[name]] for name in data.sources.names],
    }
    if data.features.embedding_columns:
        description["embedding_columns"] = data.features.embedding_columns
    if data.label_spellings:
        description["label_spellings"] = data.label_spellings.names
    arrays = {
        # An array, because safetensors limits its metadata and untrusted names have no size limit.
        "description": np.frombuffer(json.dumps(description).encode(), np.uint8),
        "numbers": data.features.numbers,
        "categories": data.features.categories,
        "labels": data.labels.codes,
        "sources": data.sources.codes,
        **{
            name: np.frombuffer(getattr(data, name).tobytes(), np.uint8) for name in _DIGEST_COLUMNS
        },
    }
    if data.label_spellings:
        arrays["label_spellings"] = data.label_spellings.codes
    save_file({name: np.ascontiguousarray(array) for name, array in arrays.items()}, path)


def load_period(path: str | os.PathLike[str]) -> PeriodData:
    """Read what `save_period` wrote."""
    try:
        arrays = load_file(path)
        description = json.loads(arrays["description"].tobytes())
        if description["format"] > PERIOD_FORMAT_VERSION:
            raise TempregError(f"{path} was written by a newer tempreg. Upgrade to read it.")
        labels, sources = (
            CategoricalColumn(tuple(dict(description[key])), arrays[key], dict(description[key]))
            for key in ("labels", "sources")
        )
        label_spellings = None
        if "label_spellings" in description:
            texts = {text: text for text in description["label_spellings"]}
            label_spellings = CategoricalColumn(tuple(texts), arrays["label_spellings"], texts)
        return PeriodData(
            Period(description["unit"], description["ordinal"]),
            Features(
                arrays["numbers"],
                arrays["categories"],
                description["embedded"],
                embedding_columns=description.get("embedding_columns", 0),
            ),
            labels,
            sources,
            label_spellings=label_spellings,
            **{name: arrays[name].view(DIGEST) for name in _DIGEST_COLUMNS},
        )
    except (SafetensorError, KeyError, TypeError, ValueError) as error:
        raise IntegrityError(f"{path} is damaged ({error}). Restore it from a backup.") from None
