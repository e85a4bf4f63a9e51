"""The `update` command, and its three steps as commands: `train`, `deploy` and `promote`."""

from collections.abc import Mapping, Sequence
from typing import Any, Unpack

from tempreg.data.period import Period
from tempreg.errors import InputError
from tempreg.io.formats.in_memory import materialize_stream
from tempreg.io.reading import Data
from tempreg.lifecycle import configuration
from tempreg.lifecycle.deletion.source_names import omit_source_names
from tempreg.lifecycle.ingestion import storage
from tempreg.lifecycle.ingestion.pipeline import ingest_data
from tempreg.lifecycle.promotion.gate import evaluate_and_promote
from tempreg.lifecycle.results import Challenger, GateResult, Update
from tempreg.lifecycle.training import deploy_challenger, train_missing_heads
from tempreg.registry.model import ModelHandle, open_model, retry_on_conflict
from tempreg.registry.records.state import CHALLENGER
from tempreg.settings.base import ColumnNames
from tempreg.settings.commands import document_options, validate_options
from tempreg.settings.dataset import DecodingOptions
from tempreg.settings.gate import PromotionOptions
from tempreg.settings.keywords import DeployKeywords, PromoteKeywords, TrainKeywords, UpdateKeywords


@document_options("update")
def update(
    name: str,
    data: Data,
    *,
    validation: Data | None = None,
    reference: Data | None = None,
    promote: bool = True,
    text: ColumnNames | None = None,
    features: ColumnNames | None = None,
    label: str | None = None,
    time: str | None = None,
    **options: Unpack[UpdateKeywords],
) -> Update:
    """Train the missing heads, deploy their vote and promote it. Safe to rerun.

    A head is a small model trained on one period, such as a month. The first run creates the model
    and stores its options, so later runs need only `name` and `data`.

    Parameters
    ----------
    name : str
        The name of the registered model.
    data : path, list of paths or DataFrame
        The labelled, dated rows: files, directories, globs or URLs.
    validation : path or DataFrame, optional
        Trusted rows on which the gate scores a new deployment. They are stored for later runs.
        By default, the newest period.
    reference : path or DataFrame, optional
        Trusted rows. Each source is weighted by how much its rows resemble them.
    promote : bool, default True
        Promote the new deployment. Otherwise it is only registered as the challenger.
    text, features : str or list of str, optional
        The columns to predict from: text, and numbers, categories or embeddings.
    label, time : str, optional
        The column of labels, and the column of dates or times that puts each row in a period.
    **options
        See docs/options.md, or ``help()`` on this function, which lists each one.

    Returns
    -------
    Update
        Its ``ok`` is False if the gate refused, or if a period has just been found incomplete.

    Examples
    --------
    >>> tempreg.update("tickets", "tickets.csv", text="text", label="team", time="date")
    """
    explicit_options = validate_options(
        "update", options, text=text, features=features, label=label, time=time
    )
    promotion = PromotionOptions.from_options(explicit_options)
    # A step that is retried after a commit conflict reads its input again.
    data = materialize_stream(data)
    validation = materialize_stream(validation)
    reference = materialize_stream(reference)
    with open_model(name, "update", explicit_options) as model:
        input_report, run_periods = ingest_data(
            model, data, validation, reference, explicit_options
        )
        older_periods = run_periods.head_periods[: -model.state.voting.size]
        trained = train_missing_heads(model, model.state, older_periods) if older_periods else []
        result = redeploy(model, promotion if promote else None, run_periods.end)
        changes = {"intake": input_report, "trained": (*trained, *result.trained)}
        return log_result(model, result.model_copy(update=changes))


@document_options("train")
def train(
    name: str,
    data: Data,
    *,
    reference: Data | None = None,
    text: ColumnNames | None = None,
    features: ColumnNames | None = None,
    label: str | None = None,
    time: str | None = None,
    **options: Unpack[TrainKeywords],
) -> Update:
    """Register the heads that a deployment needs and lacks.

    Parameters
    ----------
    name : str
        The name of the registered model.
    data : path, list of paths or DataFrame
        The labelled, dated rows: files, directories, globs or URLs.
    reference : path or DataFrame, optional
        Trusted rows. Each source is weighted by how much its rows resemble them.
    text, features : str or list of str, optional
        The columns to predict from: text, and numbers, categories or embeddings.
    label, time : str, optional
        The column of labels, and the column of dates or times that puts each row in a period.
    **options
        See docs/options.md, or ``help()`` on this function, which lists each one.

    Examples
    --------
    >>> tempreg.train("tickets", "tickets.csv", text="text", label="team", time="date")
    """
    explicit_options = validate_options(
        "train", options, text=text, features=features, label=label, time=time
    )
    data = materialize_stream(data)
    reference = materialize_stream(reference)
    with open_model(name, "train", explicit_options) as model:
        input_report, run_periods = ingest_data(model, data, None, reference, explicit_options)
        trained = train_missing_heads(model, model.state, run_periods.head_periods)
        return log_result(model, Update(name=name, intake=input_report, trained=tuple(trained)))


@document_options("deploy")
def deploy(name: str, *, until: Any = None, **options: Unpack[DeployKeywords]) -> Update:
    """Register the vote of the trained heads, and make it the challenger.

    Parameters
    ----------
    name : str
        The name of the registered model.
    until : str or int, optional
        The last period of the vote. By default, the newest one that is trained.
    **options
        See docs/options.md, or ``help()`` on this function, which lists each one.

    Examples
    --------
    >>> tempreg.deploy("tickets", size=6)
    """
    validate_options("deploy", options)
    with open_model(name, "deploy", options) as model:
        end = None if until is None else model.state.pinned.parse_period(until)
        if end and not model.state.is_sealed(end):
            raise InputError(
                f"{name} is trained until {model.state.until}, not {end}. Run 'tempreg train'."
            )
        challenger = _deploy_version(model, end, options)
        return log_result(
            model, Update(name=name, trained=challenger.trained, deployment=challenger)
        )


@document_options("promote")
def promote(
    name: str,
    *,
    version: int | str = CHALLENGER,
    validation: Data | None = None,
    **options: Unpack[PromoteKeywords],
) -> Update:
    """Check a deployment with the gate, and move the alias if it passes.

    The gate's options and `validation` are stored.

    Parameters
    ----------
    name : str
        The name of the registered model.
    version : int or str, default "challenger"
        A deployment's version number or alias.
    validation : path or DataFrame, optional
        Trusted rows on which the gate scores a new deployment. They are stored for later runs.
        By default, the newest period.
    **options
        See docs/options.md, or ``help()`` on this function, which lists each one.

    Examples
    --------
    >>> tempreg.promote("tickets", min_accuracy=0.8)
    """
    validate_options("promote", options)
    with open_model(name, "promote", options) as model:
        return log_result(
            model, Update(name=name, gate=_promote_version(model, options, version, validation))
        )


def redeploy(
    model: ModelHandle,
    promotion: PromotionOptions | None,
    end: Period | None = None,
    changes: Sequence[str] = (),
) -> Update:
    """Deploy the stored state up to `end`, and run the gate unless `promotion` is None."""
    return promote_challenger(model, _deploy_version(model, end, {}), promotion, changes)


def promote_challenger(
    model: ModelHandle,
    challenger: Challenger,
    promotion: PromotionOptions | None,
    changes: Sequence[str] = (),
) -> Update:
    """Run the gate on `challenger` unless `promotion` is None, and return the command's result."""
    gate_result = None
    if promotion:
        gate_result = _promote_version(model, promotion.get_explicit_options(), CHALLENGER, None)
    return Update(
        name=model.name,
        changes=tuple(changes),
        trained=challenger.trained,
        deployment=challenger,
        gate=gate_result,
    )


def log_result(model: ModelHandle, result: Update) -> Update:
    """Log `result` and the stored settings to the command's run, and return `result`."""
    state = model.state
    for settings in (state.pinned.recipe, state.voting, state.intake, state.gate):
        model.run.log_params(dict(settings))
    model.run.log_metrics(result.get_metrics())
    model.run.log_text(str(omit_source_names(result)), "summary.txt")
    return result


@retry_on_conflict
def _deploy_version(
    model: ModelHandle, end: Period | None, options: Mapping[str, Any]
) -> Challenger:
    state = configuration.apply_options(model.state, options)
    return deploy_challenger(model, state, end or state.last_sealed_period)


@retry_on_conflict
def _promote_version(
    model: ModelHandle, options: Mapping[str, Any], version: int | str, validation: Data | None
) -> GateResult:
    state = configuration.apply_options(model.state, options)
    promotion = PromotionOptions.from_options(options)
    decoding = DecodingOptions.from_options(options).get_explicit_options()
    schema = state.pinned.recipe.replace(**decoding)
    if (rows := storage.read_trusted_rows(model, validation, schema)) is not None:
        challenger = model.resolve_version(state.aliases.get(str(version), version))
        for pinned in (state.pinned, model.deployments.read_manifest(challenger).pinned):
            storage.store_trusted_rows(model, pinned, rows, "validation")
        state = state.replace(validation=rows.digest)
    return evaluate_and_promote(model, state, promotion, version)
