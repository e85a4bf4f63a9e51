"""Detecting and repairing SQLite stores that were moved or copied.

MLflow records absolute paths, so such a store still reads, writes and deletes in its original
directory. MLflow has no call that changes those paths, so this module uses SQL.
"""

import shlex
import shutil
import sqlite3
import sys
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

from mlflow.utils.file_utils import local_file_uri_to_path

from tempreg.errors import InputError

DATABASE_TAG = "tempreg_database"
"""On an experiment: the SQLite file that owns its files."""

_LOCATION_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)
_EXPERIMENTS_QUERY = f"""
    SELECT experiment_id, artifact_location, creation_time, (
        SELECT value FROM experiment_tags AS tags
        WHERE tags.experiment_id = experiments.experiment_id AND key = '{DATABASE_TAG}'
    ) FROM experiments WHERE name LIKE 'tempreg%'
"""
_DIRECTORIES_QUERY = """
    SELECT 'models/' || model_id FROM logged_models WHERE experiment_id = :id
    UNION ALL SELECT run_uuid FROM runs WHERE experiment_id = :id
"""


@dataclass(frozen=True)
class _Relocation:
    recorded_root: str
    """The artifact root, exactly as it is written in the database."""
    target: Path

    @property
    def origin(self) -> Path:
        return Path(local_file_uri_to_path(self.recorded_root))


def require_unmoved_store(database: Path, *registries: Path) -> None:
    """Raise if the tracking `database` still refers to the artifacts of its original location."""
    if relocation := next(_find_relocations(database.resolve()), None):
        files = [str(file.resolve()) for file in (database, *registries)]
        command = shlex.join([sys.executable, "-m", __name__, *files])
        raise InputError(
            f"The store {database} was moved or copied, and still points at the files in "
            f"{relocation.origin}. To make it use files of its own in {relocation.target}, "
            f"run: {command}"
        )


def relocate_store(database: Path, *registries: Path) -> list[str]:
    """Give `database` separate artifacts, and return messages. The originals are only read."""
    database = database.resolve()
    messages = []
    for relocation in dict.fromkeys(_find_relocations(database)):
        _copy_missing_directories(database, relocation)
        # The tracking database is updated last, so that an interrupted run is still detected.
        for file in (*registries, database):
            _update_locations(file, relocation, database)
        messages.append(
            f"{database} now uses {relocation.target}, and no longer {relocation.origin}."
        )
    return messages


def _find_relocations(database: Path) -> Iterator[_Relocation]:
    experiments = _query_database(database, _EXPERIMENTS_QUERY)
    for experiment_id, location, creation_time, owner in experiments:
        root, _, name = location.rpartition("/")
        if name != str(experiment_id) or not (root.startswith("file:") or Path(root).is_absolute()):
            continue
        origin = Path(local_file_uri_to_path(root)).resolve()
        if target := _find_moved_root(database, origin, experiment_id):
            yield _Relocation(root, target)
            continue
        # Without the tag, only MLflow's default layout tells where the original would be.
        original = Path(owner) if owner else origin.with_name("mlflow.db")
        if (
            original.is_file()
            and not original.samefile(database)
            and (experiment_id, location, creation_time)
            in (row[:3] for row in _query_database(original, _EXPERIMENTS_QUERY))
        ):
            default_root = database.with_name("mlruns")
            is_available = default_root.resolve() != origin and not default_root.exists()
            fallback_root = database.with_name(f"{database.name}-mlruns")
            yield _Relocation(root, default_root if is_available else fallback_root)


def _find_moved_root(database: Path, origin: Path, experiment_id: int) -> Path | None:
    """Find an artifact root near `database`, other than `origin`, with the experiment's files."""
    for parent in database.parents:
        if (root := parent / origin.name).resolve() == origin:
            break
        if (root / str(experiment_id)).is_dir() and any(
            (root / str(experiment_id) / directory).is_dir()
            for (directory,) in _query_database(database, _DIRECTORIES_QUERY, id=experiment_id)
        ):
            return root
    return None


def _copy_missing_directories(database: Path, relocation: _Relocation) -> None:
    query = "SELECT experiment_id, artifact_location FROM experiments"
    for experiment_id, location in _query_database(database, query):
        if location != f"{relocation.recorded_root}/{experiment_id}":
            continue
        for (directory,) in _query_database(database, _DIRECTORIES_QUERY, id=experiment_id):
            source = relocation.origin / str(experiment_id) / directory
            destination = relocation.target / str(experiment_id) / directory
            if source.is_dir() and not destination.exists():
                staging_directory = destination.with_name(f"{destination.name}.new")
                shutil.copytree(source, staging_directory, dirs_exist_ok=True)
                staging_directory.rename(destination)


def _update_locations(file: Path, relocation: _Relocation, owner: Path) -> None:
    values = {
        "old": f"{relocation.recorded_root}/",
        "new": f"{relocation.target}/",
        "owner": str(owner),
    }
    with closing(sqlite3.connect(file, timeout=20)) as connection, connection:
        connection.execute(
            f"INSERT OR REPLACE INTO experiment_tags (key, value, experiment_id) "
            f"SELECT '{DATABASE_TAG}', :owner, experiment_id FROM experiments "
            "WHERE name LIKE 'tempreg%' AND instr(artifact_location, :old) = 1",
            values,
        )
        for table, column in _LOCATION_COLUMNS:
            connection.execute(
                f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                f"WHERE instr({column}, :old) = 1",
                values,
            )


def _query_database(database: Path, query: str, **values: int) -> list[sqlite3.Row]:
    uri = f"{database.absolute().as_uri()}?mode=ro"
    with closing(sqlite3.connect(uri, timeout=20, uri=True)) as connection:
        return connection.execute(query, values).fetchall()


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit("Give the path of the store's SQLite file, such as mlflow.db.")
    try:
        print(
            "\n".join(relocate_store(*map(Path, sys.argv[1:]))) or "The store uses its own files."
        )
    except (OSError, sqlite3.Error) as error:
        sys.exit(f"Could not relocate {sys.argv[1]}: {error}. Run this again once that is fixed.")
