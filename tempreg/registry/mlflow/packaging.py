"""The files that make a directory an MLflow model: its signature, requirements and wheel."""

import hashlib
import json
import platform
import re
from base64 import urlsafe_b64encode
from functools import cache
from importlib import metadata
from importlib.machinery import EXTENSION_SUFFIXES
from importlib.util import find_spec
from io import BytesIO
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

from mlflow import pyfunc
from mlflow.models import Model, ModelSignature
from mlflow.types import ColSpec, ParamSchema, ParamSpec, Schema
from mlflow.types.schema import AnyType

from tempreg.data.schema import FeatureType, get_feature_types
from tempreg.ensemble.predictions import CERTIFICATES, CERTIFIED_SOURCES, PREDICTION, SCORE
from tempreg.registry.records.deployment import Manifest
from tempreg.settings.learner import CustomEstimator
from tempreg.settings.prediction import PredictOptions
from tempreg.settings.recipe import Recipe
from tempreg.settings.runtime import RuntimeOptions

LOADER_MODULE = "tempreg.registry.pyfunc"
_PACKAGE_DIRECTORY = Path(__file__).parents[2]
_PINNED_PACKAGES = (
    "mlflow",
    "huggingface-hub",
    "numpy",
    "pandas",
    "pyarrow",
    "safetensors",
    "tokenizers",
    "torch",
    "transformers",
)


def write_model_files(
    directory: Path, manifest: Manifest, run_id: str, *, for_serving: bool
) -> None:
    """Write MLmodel and the environment files.

    An index might resolve the name ``tempreg`` to a third party's package, so a model `for_serving`
    includes this installation. It also has an input example.
    """
    recipe = manifest.pinned.recipe
    versions = recipe.learner.versions if isinstance(recipe.learner, CustomEstimator) else {}
    libraries = [f"{name}=={version}" for name, version in versions.items()]
    requirements = [
        *_pin_requirements(),
        *libraries,
        *([_write_wheel(directory)] if for_serving else []),
    ]
    python = platform.python_version()
    (directory / "requirements.txt").write_text("\n".join(requirements) + "\n")
    (directory / "python_env.yaml").write_text(
        f"python: {python}\nbuild_dependencies: [pip]\ndependencies: [-r requirements.txt]\n"
    )
    (directory / "conda.yaml").write_text(
        "name: tempreg\nchannels: [conda-forge]\n"
        f"dependencies: [python={python}, pip, pip: [-r requirements.txt]]\n"
    )
    model = Model(run_id=run_id, signature=_build_signature(manifest))
    if for_serving:
        model.saved_input_example_info = _write_input_example(directory, recipe)
    # A caller's ``model_config`` can set only the keys that are stored.
    config = RuntimeOptions().model_dump(mode="json", exclude={"engine"})
    pyfunc.add_to_model(
        model,
        LOADER_MODULE,
        conda_env="conda.yaml",
        python_env="python_env.yaml",
        model_config=config,
    )
    model.save(directory / "MLmodel")


@cache
def _pin_requirements() -> list[str]:
    # An index has torch 2.13.0, but not this machine's 2.13.0+cpu.
    return [f"{name}=={metadata.version(name).partition('+')[0]}" for name in _PINNED_PACKAGES]


def _write_input_example(directory: Path, recipe: Recipe) -> dict[str, str]:
    """Write a synthetic row. A real one would store untrusted text that `forget` cannot erase."""
    examples: dict[FeatureType, object] = {
        "number": 0.0,
        "datetime": "2024-01-01",
        "duration": "PT0S",
        "category": "category",
        "boolean": True,
        "embedding": [0.0] * (recipe.embedding_width or 0),
    }
    row: dict[str, object] = dict.fromkeys(recipe.text, "Your text goes here.")
    row |= {name: examples[type_name] for name, type_name in get_feature_types(recipe).items()}
    table = {"columns": list(row), "data": [list(row.values())]}
    example_name = "input_example.json"
    request_name = "serving_input_example.json"
    (directory / example_name).write_text(json.dumps(table))
    (directory / request_name).write_text(json.dumps({"dataframe_split": table}))
    return {
        "type": "dataframe",
        "pandas_orient": "split",
        "artifact_path": example_name,
        "serving_input_path": request_name,
    }


def _build_signature(manifest: Manifest) -> ModelSignature:
    recipe = manifest.pinned.recipe
    # A numeric type would refuse integers. A nested input has its dotted name, and the loader
    # also accepts the column in which its path starts.
    inputs = [ColSpec("string", name) for name in recipe.text]
    inputs += [ColSpec(AnyType(), name) for name in recipe.features]
    outputs = [ColSpec("long" if manifest.integer_labels else "string", PREDICTION, required=False)]
    radii = [*CERTIFICATES, *([CERTIFIED_SOURCES] if recipe.source_groups else [])]
    outputs += [ColSpec("integer", name) for name in radii]
    if recipe.positive is not None:
        outputs.append(ColSpec("double", SCORE))
    params = [
        ParamSpec(name, "boolean" if field.annotation is bool else "long", field.default)
        for name, field in PredictOptions.model_fields.items()
        if field.default is not None
    ]
    if recipe.positive is not None:
        params += [
            ParamSpec("threshold", "double", manifest.voting.threshold),
            ParamSpec("score_bounds", "string", ""),
        ]
    return ModelSignature(Schema([*inputs]), Schema([*outputs]), ParamSchema(params))


def _write_wheel(directory: Path) -> str:
    """Write the installed tempreg as a wheel in `directory`, and return its requirement line.

    pip resolves a wheel's path against the working directory, but ``--find-links`` against the file
    that has it. No public index accepts a version with a ``+``, so only this wheel can satisfy the
    pin.
    """
    version, tag, content = _build_wheel()
    (directory / "wheels").mkdir()
    (directory / f"wheels/tempreg-{version}-{tag}.whl").write_bytes(content)
    # MLflow would warn of a mismatch wherever the training installation loads the model. It does
    # not follow this spelling of ``-r``, and so never sees the pin.
    pin = f"wheels/tempreg-{version}.txt"
    (directory / pin).write_text(f"--find-links .\ntempreg=={version}\n")
    return f"--requirement={pin}"


@cache
def _build_wheel() -> tuple[str, str, bytes]:
    """Return the wheel's version, its tag and its bytes."""
    installed = metadata.distribution("tempreg")
    files = _read_package_files()
    content_digest = hashlib.sha256(b"".join(files.values())).hexdigest()[:12]
    # MLflow caches environments by their requirements' text, so the name must follow the content.
    version = f"{installed.version.partition('+')[0]}+g{content_digest}"
    description = (installed.read_text("METADATA") or "").replace(
        f"\nVersion: {installed.version}\n", f"\nVersion: {version}\n", 1
    )
    wheel_info = installed.read_text("WHEEL") or ""
    tag = re.findall("^Tag: (.*)", wheel_info, re.M)[0]
    dist_info = f"tempreg-{version}.dist-info"
    files |= {
        f"{dist_info}/METADATA": description.encode(),
        f"{dist_info}/WHEEL": wheel_info.encode(),
    }
    record = [
        f"{path},sha256={_compute_record_hash(data)},{len(data)}\n" for path, data in files.items()
    ]
    files[f"{dist_info}/RECORD"] = "".join([*record, f"{dist_info}/RECORD,,\n"]).encode()

    with ZipFile(buffer := BytesIO(), "w", ZIP_DEFLATED, compresslevel=1) as wheel:
        for path, data in files.items():
            wheel.writestr(path, data)
    return version, tag, buffer.getvalue()


def _compute_record_hash(data: bytes) -> str:
    return urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")


def _read_package_files() -> dict[str, bytes]:
    paths = [path for path in sorted(_PACKAGE_DIRECTORY.rglob("*")) if path.is_file()]
    files = {
        path.relative_to(_PACKAGE_DIRECTORY.parent).as_posix(): path.read_bytes()
        for path in paths
        if "__pycache__" not in path.parts
    }
    compiled = find_spec("_tempreg")
    assert compiled is not None
    return files | {f"_tempreg{EXTENSION_SUFFIXES[0]}": Path(str(compiled.origin)).read_bytes()}
