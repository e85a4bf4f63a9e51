"""The loader that every stored MLmodel names. Its module path is part of the stored format."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import mlflow.pyfunc
import pandas as pd
import pyarrow as pa
from mlflow.exceptions import MlflowException
from mlflow.models import Model
from mlflow.pyfunc import scoring_server
from mlflow.types import Schema

from tempreg.ensemble.predictions import PREDICTION, SCORE, SCORE_BOUNDS
from tempreg.errors import InputError
from tempreg.registry.predictor import Predictor
from tempreg.registry.request_rows import extract_rows
from tempreg.settings.runtime import RuntimeOptions

_input_schemas: list[Schema] = []
"""The input signatures of the tempreg models that this process has loaded."""


@dataclass(frozen=True)
class _Pyfunc:
    predictor: Predictor

    def predict(self, data: Any, params: dict[str, Any] | None = None) -> pd.DataFrame:
        with _translate_input_errors():
            result = self.predictor.predict(data, **(params or {}))
        if _is_in_spark_task():
            if result[PREDICTION].isna().any():
                label_type = pa.int64() if self.predictor.integer_labels else pa.string()
                labels = pa.array(result[PREDICTION].tolist(), label_type)
                result[PREDICTION] = _NullPreservingArray(labels)
        elif SCORE in result and result[SCORE].hasnans:
            # No head voted. MLflow's server would write NaN, which is not JSON.
            for name in result.columns.intersection([SCORE, *SCORE_BOUNDS]):
                result[name] = result[name].astype(object).where(result[name].notna(), None)
        return result

    def get_raw_model(self) -> Predictor:
        return self.predictor


class _NullPreservingArray(pd.arrays.ArrowExtensionArray):
    """A column that already has Spark's type, and ignores casts.

    ``spark_udf`` casts each result to a NumPy type, and those have no null: a missing label would
    become the text "None", or fail as an integer.
    """

    def astype(self, dtype: Any, copy: bool = True) -> Any:
        return pd.arrays.ArrowExtensionArray(self.__arrow_array__())


def _is_in_spark_task() -> bool:
    spark = sys.modules.get("pyspark")
    return spark is not None and spark.TaskContext.get() is not None


@contextmanager
def _translate_input_errors() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise MlflowException.invalid_parameter_value(str(error)) from error


@cache
def _disable_input_conversion() -> None:
    """Make MLflow pass the input of a tempreg model unchanged. Other models are not affected.

    MLflow builds a DataFrame, in which one null rounds a column's 64-bit integers. It also refuses
    nested records and checks each cell in Python, and has no option against any of that. If a later
    MLflow removes either function, `Predictor` refuses the cells that the conversion has changed.
    """
    parse_data: Any = getattr(scoring_server, "infer_and_parse_data", None)
    enforce_schema: Any = getattr(mlflow.pyfunc, "_enforce_schema", None)

    def parse_request(data: Any, schema: Schema | None = None) -> Any:
        if schema not in _input_schemas:
            return parse_data(data, schema)
        with _translate_input_errors():
            return extract_rows(data)

    def enforce_other_schemas(data: Any, schema: Schema, flavor: str | None = None) -> Any:
        return data if flavor == __name__ else enforce_schema(data, schema, flavor)

    if enforce_schema:
        mlflow.pyfunc._enforce_schema = enforce_other_schemas  # type: ignore[attr-defined]
    if enforce_schema and parse_data:
        scoring_server.infer_and_parse_data = parse_request


def _load_pyfunc(path: str, model_config: Mapping[str, Any] | None = None) -> _Pyfunc:
    predictor = Predictor.load(Path(path), RuntimeOptions.from_options(model_config or {}))
    predictor.warm_up()  # A server that cannot load its encoder must not start.
    _disable_input_conversion()
    if (schema := Model.load(path).get_input_schema()) not in _input_schemas:
        _input_schemas.append(schema)
    return _Pyfunc(predictor)
