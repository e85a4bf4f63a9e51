"""MLflow's scoring protocol: from a request body to features, and from result columns to JSON."""

import json
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from io import BytesIO
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tempreg.data.conversion import KnownCategories, UnreadableCells, read_batch
from tempreg.data.features import Features
from tempreg.data.rejected_rows import RowError
from tempreg.errors import InputError
from tempreg.io.chunk import ReadOptions
from tempreg.io.reading import read_files
from tempreg.io.storage.files import DataFile
from tempreg.registry.request_rows import build_table, extract_rows
from tempreg.settings.base import check_option_names, format_flag
from tempreg.settings.dataset import DatasetSchema, DecodingOptions
from tempreg.settings.prediction import PredictOptions, ServeOptions

JSON = "application/json"
_FILE_FORMATS = {"text/csv": "delimited", "application/vnd.apache.parquet": "parquet"}
CONTENT_TYPES = (JSON, *_FILE_FORMATS)
_DEFAULT_OPTIONS = PredictOptions()
_DECODING = DecodingOptions(quote_escape="double")
"""The protocol's CSV is that of pandas, however the training files were written."""


class TooLargeError(InputError):
    """A request exceeds one of the server's limits."""


def create_limit_error(cause: str, option: str, limits: ServeOptions) -> TooLargeError:
    """Return the error for a request that exceeds the field `option` of `limits`."""
    return TooLargeError(
        f"{cause} ({format_flag(option)} is {getattr(limits, option):,}). "
        "Send less data in each request, "
        "or start the server with a higher limit."
    )


@dataclass(frozen=True)
class DecodedRequest:
    """The features of a request's rows, its params, and the cells to warn of."""

    features: Features
    options: PredictOptions
    unreadable: UnreadableCells


@dataclass(frozen=True)
class RawRequest:
    """A request body, with all that is needed to decode it in another process."""

    body: bytes
    content_type: str
    schema: DatasetSchema
    known_categories: KnownCategories

    def decode(self, limits: ServeOptions) -> DecodedRequest:
        """Decode the body. The caller must bound the memory and time that this takes."""
        row_count = 0

        def add_rows(count: int) -> None:
            nonlocal row_count
            if (row_count := row_count + count) > limits.max_request_rows:
                raise create_limit_error(
                    "The request has too many rows", "max_request_rows", limits
                )

        options = _DEFAULT_OPTIONS
        if self.content_type == JSON:
            document = _parse_json(self.body)
            tables = iter([build_table(extract_rows(document), self.schema, add_rows)])
            options = _parse_params(document.get("params"))
        else:
            tables = (build_table(table, self.schema, add_rows) for table in self._read_file())
        batches = [read_batch(table, self.schema, self.known_categories) for table in tables]
        if not batches:
            raise InputError("The request is empty. Send a header and rows.")
        features, unreadable = batches[0]
        for batch_features, batch_unreadable in batches[1:]:
            features = Features.join([features, batch_features])
            unreadable.add(batch_unreadable)
        if _measure_bytes(features) > limits.max_unpacked_bytes:
            raise create_limit_error("The decoded rows are too large", "max_unpacked_bytes", limits)
        unreadable.check(self.schema, "the request")
        return DecodedRequest(features, options, unreadable)

    def _read_file(self) -> Iterator[pa.Table]:
        """Read the body as `tempreg predict` reads a file, but refuse a malformed row."""
        file = DataFile("the request", lambda: BytesIO(self.body), _FILE_FORMATS[self.content_type])
        options = ReadOptions(self.schema.inputs, reads_all_columns=False, decoding=_DECODING)
        for chunk in read_files([file], options):
            for index in np.flatnonzero(chunk.errors != RowError.NONE)[:1]:
                error = RowError(chunk.errors[index])
                raise InputError(f"Line {chunk.lines[index]:,} has {error.reason}. {error.remedy}")
            yield pa.table(chunk.columns)


def _parse_json(body: bytes) -> Any:
    try:
        return json.loads(body)
    except (ValueError, RecursionError) as error:
        raise InputError(f"The request is not valid JSON: {error}.") from None


def _parse_params(params: object) -> PredictOptions:
    if params is None:
        return _DEFAULT_OPTIONS
    if not isinstance(params, dict):
        raise InputError('params must be an object, such as {"min_duration": 2}.')
    # Ignoring a misspelt min_duration would return predictions without the requested certificate.
    check_option_names(params, PredictOptions)
    return PredictOptions.from_options(params)


def _measure_bytes(features: Features) -> int:
    text_bytes = 0 if features.texts is None else sum(map(sys.getsizeof, features.texts))
    return features.numbers.nbytes + features.categories.nbytes + text_bytes


def format_records(columns: Mapping[str, NDArray[Any]]) -> bytes:
    """Return a JSON object for each row, separated by commas. A NaN score becomes null."""
    values = (
        np.where(np.isnan(column), None, column) if column.dtype.kind == "f" else column  # type: ignore[call-overload]
        for column in columns.values()
    )
    rows = zip(*(column.tolist() for column in values), strict=True)
    records = [dict(zip(columns, row, strict=True)) for row in rows]
    return json.dumps(records, allow_nan=False)[1:-1].encode()


def format_response(records: list[bytes], fields: Mapping[str, object]) -> list[bytes]:
    """Return the parts of a response body, from results of `format_records` and other `fields`."""
    separated = [part for slice_records in records for part in (b", ", slice_records)][1:]
    return [b'{"predictions": [', *separated, b"], " + json.dumps(fields)[1:].encode()]
