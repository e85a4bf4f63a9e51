"""Estimators as skops files, which load without running code that the user has not allowed."""

import io
import json
import os
import sys
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from importlib import metadata
from typing import Any
from zipfile import ZipFile, ZipInfo

from tempreg.errors import InputError, IntegrityError
from tempreg.skops_files.traversal import iterate_references
from tempreg.skops_files.trusted_types import get_trusted_loaders
from tempreg.skops_files.validation import validate_estimator

_SCHEMA = "schema.json"
_ALLOWED_VARIABLE = "TEMPREG_ALLOW_TYPES"


def dump(estimator: Any) -> bytes:
    """Return an estimator as a skops file. Equal estimators give equal bytes."""
    from skops.io import dumps

    _reject_tensors(estimator)
    # skops names objects and files by their memory addresses, so both are renumbered.
    object_ids: dict[Any, int] = {}
    file_names: dict[str, str] = {}
    with ZipFile(io.BytesIO(dumps(estimator))) as source:
        schema = json.loads(source.read(_SCHEMA))
        for node in _iterate_nodes(schema):
            if "__id__" in node:
                node["__id__"] = object_ids.setdefault(node["__id__"], len(object_ids) + 1)
            if "file" in node:
                node["file"] = file_names.setdefault(node["file"], str(len(file_names)))
        with ZipFile(content := io.BytesIO(), "w") as target:
            target.writestr(ZipInfo(_SCHEMA), json.dumps(schema))
            for old_name, new_name in file_names.items():
                target.writestr(ZipInfo(new_name), source.read(old_name))
    return content.getvalue()


def load(content: bytes, versions: Mapping[str, str], allowed: Iterable[str]) -> Any:
    """Return the estimator in a skops file, after checking its types, versions and indices.

    `allowed` names types, modules or packages, and TEMPREG_ALLOW_TYPES may name more.

    Raises
    ------
    InputError
        If a type is not allowed or not importable, or a library has another version.
    IntegrityError
        If the file is malformed, or an index in it is out of bounds.
    """
    from skops.io import get_untrusted_types, loads

    try:
        type_names = get_untrusted_types(data=content)
        _check_types(type_names, content, allowed)
        _check_versions(versions)
        estimator = loads(content, trusted=type_names)
    except InputError:
        raise
    except (ImportError, AttributeError) as error:
        raise InputError(
            f"This model's estimator needs code that is not here: {error}. Put it on PYTHONPATH."
        ) from error
    except Exception as error:
        raise IntegrityError(
            f"The stored estimator is damaged: loading raised {type(error).__name__}."
        ) from error
    validate_estimator(estimator)
    return estimator


def get_library_versions(content: bytes) -> dict[str, str]:
    """Return the installed libraries whose estimators are in a skops file, with their versions."""
    modules = {node["__module__"] for node in _read_nodes(content)}
    # Arrays are stored in formats that NumPy and SciPy keep stable.
    packages = {module.partition(".")[0] for module in modules} - {"numpy", "scipy", "pandas"}
    packages.add("sklearn")  # A user's subclass has its base's attributes, under another name.
    libraries = {name for package in packages for name in _get_distributions().get(package, ())}
    return {name: metadata.version(name) for name in sorted(libraries - {"tempreg"})}


def _reject_tensors(estimator: Any) -> None:
    if (torch := sys.modules.get("torch")) is None:
        return
    if any(isinstance(value, torch.Tensor) for _, _, value in iterate_references(estimator)):
        raise InputError(
            f"{type(estimator).__name__} holds torch tensors, which skops cannot store. Keep its "
            "weights as NumPy arrays, as in docs/estimators.md."
        )


def _check_types(type_names: Iterable[str], content: bytes, allowed: Iterable[str]) -> None:
    """Raise unless each of `type_names` is allowed by the user, or is one of scikit-learn's."""
    # The loader matters: ConstructorFromReduceNode would call a function, not only import it.
    trusted_loaders = get_trusted_loaders()
    trusted_names = set(trusted_loaders)
    for node in _read_nodes(content):
        name = f"{node['__module__']}.{node['__class__']}"
        if node["__loader__"] not in trusted_loaders.get(name, ()):
            trusted_names.discard(name)
    allowed_names = [*allowed, *os.environ.get(_ALLOWED_VARIABLE, "").split(",")]
    prefixes = tuple(f"{name.strip()}." for name in allowed_names)
    if refused_names := ",".join(
        name
        for name in type_names
        if name not in trusted_names and not f"{name}.".startswith(prefixes)
    ):
        raise InputError(
            f"This model's estimator uses types whose loading could run code: {refused_names}. If "
            f"you trust them, add --allow-types {refused_names}, or set {_ALLOWED_VARIABLE} to the "
            "same. The name of a package allows all of its types."
        )


def _check_versions(versions: Mapping[str, str]) -> None:
    """Raise if a major or minor version differs. An estimator's attributes change with those."""
    for library, version in versions.items():
        installed_version = _get_installed_version(library)
        if installed_version.split(".")[:2] != version.split(".")[:2]:
            raise InputError(
                f"This model's estimator was stored with {library} {version}, and "
                f"{installed_version or 'none'} is installed. Install {library}=={version}, or fit "
                "the heads again with 'tempreg rebuild --learner'."
            )


def _read_nodes(content: bytes) -> Iterator[dict[str, Any]]:
    with ZipFile(io.BytesIO(content)) as file:
        return _iterate_nodes(json.loads(file.read(_SCHEMA)))


def _iterate_nodes(value: Any) -> Iterator[dict[str, Any]]:
    """Yield each stored object's description, in the order of the file."""
    if isinstance(value, dict) and isinstance(value.get("__loader__"), str):
        yield value
    if isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from _iterate_nodes(child)


_get_distributions = cache(metadata.packages_distributions)


def _get_installed_version(library: str) -> str:
    return next((match.version for match in metadata.distributions(name=library)), "")
