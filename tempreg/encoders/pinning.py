"""Finding an encoder's files, and pinning them by revision and digest."""

import hashlib
import re
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from tempreg.encoders.config import EncoderModelConfig
from tempreg.errors import InputError, IntegrityError
from tempreg.progress import track_progress
from tempreg.settings.encoder import LEGACY_ENCODER_RULES, NEWEST_ENCODER_RULES, EncoderOptions

# Configuration, vocabularies and plain arrays: no format that can carry code.
_INCLUDED = ["*.json", "*.txt", "*.model", "*.codes", "*model.safetensors", "model-*.safetensors"]
_EXCLUDED = [".*", "onnx/*", "openvino/*", "coreml/*", "checkpoint-*"]
_COMMIT = re.compile("[0-9a-f]{40}")


def pin[E: EncoderOptions](options: E) -> E:
    """Fill in every unset option, so that the same texts always give the same features.

    A hub model is downloaded and pinned to its commit, and a directory to its absolute path. Both
    are pinned to the digest of their files. `options` that are already pinned cost nothing.
    """
    name = options.encoder
    is_relative = name.startswith((".", "~"))
    is_complete = options.pooling and options.encoder_rules and options.encoder_digest is not None
    if is_complete and _COMMIT.fullmatch(options.revision or "") and not is_relative:
        return options
    if is_relative or Path(name).is_absolute() or Path(name).is_dir():
        directory = Path(name).expanduser().resolve()
        name = str(directory)
        revision = digest = _digest_files(directory, name)
        if options.revision not in (None, revision):
            raise InputError(
                f"--revision {options.revision} is not the digest of {name}. Omit --revision."
            )
    else:
        directory = _download_snapshot(name, options.revision)
        revision = directory.name
        digest = _digest_files(directory, name)
    if options.encoder_digest not in (None, "", digest):
        raise InputError(
            f"--encoder-digest is {options.encoder_digest}, but the files of {name} in {directory} "
            f"have the digest {digest}. Restore the files, or omit --encoder-digest."
        )
    declared = EncoderModelConfig.read(directory, options)
    return options.replace(
        encoder=name,
        revision=revision,
        encoder_digest=digest,
        pooling=options.pooling or declared.get_pooling(),
        # Format 1 left the prompt unset, and its features are stored under that key.
        prompt=options.prompt if options.encoder_rules == LEGACY_ENCODER_RULES else declared.prompt,
        encoder_rules=options.encoder_rules or NEWEST_ENCODER_RULES,
    )


def find_model_directory(options: EncoderOptions) -> Path:
    """Return the directory with a pinned encoder's files, after checking that they are complete.

    The network is used only if some are missing from the hub's cache.
    """
    name = options.encoder
    if (directory := Path(name)).is_absolute():
        if _digest_files(directory, name) != options.revision:
            raise IntegrityError(
                f"The files in {directory} have changed since the encoder was pinned. "
                "Restore them, or rebuild the model with the new encoder."
            )
        return directory
    directory = _download_snapshot(name, options.revision)
    if not options.encoder_digest:
        _require_file_listing(name, directory)
    elif (digest := _digest_files(directory, name)) != options.encoder_digest:
        raise IntegrityError(
            f"The cached files of {name} in {directory} are incomplete or changed: their digest is "
            f"{digest}, and the model was trained with {options.encoder_digest}. Delete "
            f"{directory.parents[1]} and run again with access to the hub, or use --bundle-encoder."
        )
    return directory


def list_model_files(directory: Path) -> list[str]:
    """Return the paths of the encoder's files, relative to `directory` and sorted."""
    paths = [*directory.glob("*"), *directory.glob("*/*")]
    names = sorted(path.relative_to(directory).as_posix() for path in paths if path.is_file())
    return [n for n in names if _matches_any(n, _INCLUDED) and not _matches_any(n, _EXCLUDED)]


def _matches_any(name: str, patterns: list[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)


def _digest_files(directory: Path, encoder_name: str) -> str:
    """Return the digest of the names and contents of the encoder's files, or raise if none."""
    if not (directory / "config.json").is_file():
        raise InputError(
            f"--encoder {encoder_name} has no config.json. Name a transformers model, or the "
            "directory that its save_pretrained wrote."
        )
    if not any(directory.glob("model*.safetensors")):
        raise InputError(
            f"--encoder {encoder_name} has no safetensors weights, and pickles are never loaded. "
            "Convert it with save_pretrained, and name that directory."
        )
    digest = hashlib.sha256()
    for name in list_model_files(directory):
        with (directory / name).open("rb") as file:
            digest.update(f"{name}\0".encode() + hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()[:40]


def _download_snapshot(name: str, revision: str | None) -> Path:
    """Return the directory in the hub's cache, named by its commit, with the encoder's files."""
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils import tqdm  # type: ignore[attr-defined]

    class DisabledProgressBar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(*args, **options | {"disable": True})  # type: ignore[no-untyped-call]

    try:
        with track_progress("Fetching the encoder", None):
            directory = snapshot_download(
                name,
                revision=revision,
                allow_patterns=_INCLUDED,
                ignore_patterns=_EXCLUDED,
                tqdm_class=DisabledProgressBar,
            )
    except errors.RevisionNotFoundError:
        raise InputError(f"{name} has no revision {revision!r}. Check --revision.") from None
    except errors.IncompleteSnapshotError as error:
        raise IntegrityError(
            f"The cached files of {name} are incomplete. Run again with access to the hub, or use "
            "--bundle-encoder."
        ) from error
    except Exception as error:  # The hub lets its HTTP client's errors through.
        raise InputError(
            f"--encoder {name} is neither a directory nor a model that the hub serves "
            f"({type(error).__name__}). Check the name, the connection and HF_TOKEN."
        ) from error
    return Path(directory)


def _require_file_listing(name: str, snapshot: Path) -> None:
    """Raise unless the hub's cache lists the files of `snapshot`.

    The hub compares a snapshot with that listing. Offline and without it, any subset passes.
    """
    from huggingface_hub import errors, get_cached_repo_tree

    try:
        get_cached_repo_tree(name, revision=snapshot.name)
    except errors.CachedRepoTreeNotFoundError:
        raise IntegrityError(
            f"The cached files of {name} may be incomplete: the model has no --encoder-digest, "
            f"and {snapshot.parents[1]} has no file listing in trees/. Run once with access to the "
            "hub, or copy that whole directory from a host that has."
        ) from None
