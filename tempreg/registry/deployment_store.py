"""Heads and deployments as loadable model versions, with their tags and descriptions.

MLflow renders descriptions as Markdown, so they contain counts, periods and options, and no text
from a row.
"""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import groupby
from pathlib import Path

from tempreg.encoders import Encoder
from tempreg.formatting import format_count, format_list, get_period_noun
from tempreg.registry.mlflow.artifacts import PendingVersion
from tempreg.registry.mlflow.packaging import write_model_files
from tempreg.registry.mlflow.tags import format_tag
from tempreg.registry.mlflow.versions import Version, VersionStore
from tempreg.registry.records.base import FORMAT_VERSION, compute_digest
from tempreg.registry.records.deployment import (
    ARRAYS_FILE,
    MANIFEST_FILE,
    Deployment,
    Manifest,
    write_encoder_bundle,
)


@dataclass(frozen=True)
class DeploymentStore:
    """The versions of a model's deployments, or of its heads if `stores_heads`."""

    version_store: VersionStore
    allow_types: tuple[str, ...]
    """The additional types that the heads of a custom estimator may deserialize."""
    stores_heads: bool = False

    def read_manifest(self, version: Version) -> Manifest:
        """Return the manifest of `version`, without downloading its weights."""
        with self.version_store.open_files(version, MANIFEST_FILE) as directory:
            return Manifest.read(directory / MANIFEST_FILE)

    def read_deployment(self, version: Version) -> Deployment:
        """Return the deployment of `version`, after verifying its digests and its ``key`` tag."""
        with self.version_store.open_files(version, MANIFEST_FILE, ARRAYS_FILE) as directory:
            deployment = Deployment.load(directory)
            version.require_tags({"key": self.build_tags(deployment.manifest)["key"]})
        return replace(deployment, allow_types=self.allow_types)

    def find_trained_on(self, digests: Collection[str]) -> list[Version]:
        """Return the versions that were trained on any row set in `digests`."""
        versions = self.version_store.list_versions() if digests else ()
        return [
            version
            for version in versions
            if not self.read_manifest(version).inputs.isdisjoint(digests)
        ]

    def register(
        self, deployments: Iterable[Deployment], encoder: Encoder, run_id: str
    ) -> Iterator[Version]:
        """Register each of `deployments`, and yield the lowest version that has its key."""
        return self.version_store.add_unique_versions(
            self._create_pending_version(deployment, encoder, run_id) for deployment in deployments
        )

    def _create_pending_version(
        self, deployment: Deployment, encoder: Encoder, run_id: str
    ) -> PendingVersion:
        manifest = deployment.manifest

        def write_files(directory: Path) -> None:
            deployment.save(directory)
            if manifest.bundled:
                write_encoder_bundle(encoder, directory)
            write_model_files(directory, manifest, run_id, for_serving=not self.stores_heads)

        tags = {**self.build_tags(manifest), "format": FORMAT_VERSION}
        if self.stores_heads:
            return PendingVersion(write_files, tags, describe_head(manifest), run_id)
        return PendingVersion(
            write_files, tags, describe_deployment(manifest), run_id, build_model_params(manifest)
        )

    def build_tags(self, manifest: Manifest) -> Mapping[str, str]:
        """Return the tags that a version with `manifest` must have."""
        recipe = manifest.pinned.recipe
        first, last = manifest.period_range
        tags: dict[str, object] = {
            "period_start": first,
            "period_end": last,
            "learner": recipe.learner,
        }
        if recipe.text:
            tags |= {"encoder": recipe.encoder, "encoder_revision": recipe.revision}
        tags |= {
            "positive": recipe.positive,
            "source_groups": recipe.source_groups and recipe.group_count,
        }
        if self.stores_heads:
            (slot,) = manifest.slots
            data_digest = slot.inputs[0] if len(slot.inputs) == 1 else compute_digest(slot.inputs)
            tags |= {
                "key": slot.key,
                "rows": slot.rows,
                "data_digest": data_digest,
                "weights_digest": slot.weights_digest,
                "abstains": slot.reason,
            }
        else:
            tags |= {
                "key": manifest.key,
                "until": manifest.until,
                "size": manifest.voting.size,
                "threshold": recipe.positive and manifest.voting.threshold,
                "lag": manifest.voting.lag,
                "coverage": recipe.coverage,
                "live_heads": sum(slot.reason is None for slot in manifest.slots),
                "untrusted_periods": ", ".join(manifest.untrusted),
            }
        return {name: format_tag(value) for name, value in tags.items() if value not in (None, "")}


def describe_head(manifest: Manifest) -> str:
    """Return the description of a head: its window, and its label and row counts."""
    (slot,) = manifest.slots
    first, last = manifest.period_range
    window = first if first == last else f"{first} to {last}"
    if slot.reason:
        return f"The head of {window} abstains: {slot.reason}."
    dropped = f" Sources left out: {len(slot.dropped):,}." if slot.dropped else ""
    return f"The head of {window}: {len(slot.labels):,} labels from {slot.rows:,} rows.{dropped}"


def describe_deployment(manifest: Manifest) -> str:
    """Return the description of a deployment: its purpose, training and certificates."""
    sections = (_describe_purpose, _describe_training, _describe_certificates)
    return "\n\n".join(" ".join(describe(manifest)) for describe in sections)


def build_model_params(manifest: Manifest) -> dict[str, str]:
    """Return the options behind a deployment, and the versions of its heads."""
    recipe = manifest.pinned.recipe
    first, last = manifest.period_range
    names = ["text", "features", "label", "time", "period", "learner", "coverage", "source"]
    names += ["source_groups", "positive", *(["encoder", "revision"] if recipe.text else [])]
    values = {name: getattr(recipe, name) for name in names} | dict(manifest.voting)
    if recipe.positive is None:
        del values["threshold"]
    values |= {
        "period_start": first,
        "period_end": last,
        "head_versions": _format_head_versions(manifest),
    }
    texts = {
        name: ",".join(value) if type(value) is tuple else value for name, value in values.items()
    }
    return {name: format_tag(text) for name, text in texts.items() if text not in (None, "")}


def _describe_purpose(manifest: Manifest) -> Iterator[str]:
    recipe = manifest.pinned.recipe
    label = _format_code_span(recipe.label)
    inputs = format_list(map(_format_code_span, recipe.inputs))
    if recipe.positive is None:
        yield f"Predicts {label} from {inputs}."
    else:
        yield f"Detects rows whose {label} is {_format_code_span(recipe.positive)},"
        yield f"from {inputs}. It flags a row whose score is above {manifest.voting.threshold:g}."


def _describe_training(manifest: Manifest) -> Iterator[str]:
    recipe = manifest.pinned.recipe
    first, last = manifest.period_range
    unit = get_period_noun(recipe.period)
    size = len(manifest.slots)
    heads = [head for slot in manifest.slots for head in slot.groups or [slot]]
    live_count = sum(head.weights_digest is not None for head in heads)
    rule = "is the vote" if recipe.positive is None else "gives the median score"
    yield f"It {rule} of {format_count(live_count, 'small model')} (heads),"
    yield f"trained on {first} to {last}."
    if recipe.source_groups:
        yield f"Each {unit} has a head for each of {recipe.group_count:,} groups of sources."
    yield f"Each head saw the rows of only {format_count(recipe.coverage, unit)}."
    if abstaining_count := size * recipe.group_count - live_count:
        yield f"Heads that abstain: {abstaining_count:,}."
    if manifest.untrusted:
        yield f"Periods unlike the others: {format_list(manifest.untrusted)}."


def _describe_certificates(manifest: Manifest) -> Iterator[str]:
    recipe = manifest.pinned.recipe
    unit = get_period_noun(recipe.period)
    yield (
        f"Each prediction says how many {unit}s of training rows could have "
        "been poisoned without changing it: the most recent ones (`certified_earliness`), any in "
        "a row (`certified_duration`) or any at all (`certified_periods`)."
    )
    if recipe.source_groups:
        yield "`certified_sources` says how many sources could have been dishonest throughout."
    yield "A certificate says that a prediction is stable, not that it is right."


def _format_head_versions(manifest: Manifest) -> str:
    """List the heads' versions, oldest period first, with runs written as ``3..7``."""
    numbers = [slot.version for slot in manifest.slots if slot.version]
    return ", ".join(
        f"{run[0]}..{run[-1]}" if len(run) > 1 else str(run[0])
        for run in _group_consecutive(numbers)
    )


def _group_consecutive(numbers: Iterable[int]) -> Iterator[list[int]]:
    for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0]):
        yield [number for _, number in run]


def _format_code_span(name: object) -> str:
    """Format a column name or a label as a code span, in which Markdown is not interpreted."""
    text = format_tag(name)[:60]
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence} {text} {fence}" if "`" in text else f"`{text}`"
