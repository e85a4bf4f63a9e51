"""Poison the rows, retrain, and check the new predictions against the old certificates."""

from collections.abc import Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Unpack

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from tempreg.certifier import AnyCertificates
from tempreg.data.categorical import CategoricalColumn
from tempreg.data.dataset import Dataset, read_dataset, read_labelled
from tempreg.data.features import Features
from tempreg.encoders import Encoder, pin
from tempreg.encoders.cache import FeatureCache
from tempreg.ensemble.ensemble import Ensemble, compute_outputs_by_head
from tempreg.ensemble.metrics import compute_fraction, is_certified
from tempreg.evaluation.attack.plan import AttackPlan, Scenario
from tempreg.evaluation.attack.poisoning import INVENTED_LABEL, insert_trigger
from tempreg.evaluation.attack.result import AttackResult, AttackTrial
from tempreg.evaluation.attack.retrainer import BASELINES, VOTE, AttackRows, Defences, Retrainer
from tempreg.heads.base import Head
from tempreg.io.normalization import normalize_label
from tempreg.io.reading import Data
from tempreg.io.writers.destinations import resolve_destination
from tempreg.io.writers.table import open_table_writer
from tempreg.registry.mlflow.runs import start_standalone_run
from tempreg.settings.base import ColumnNames
from tempreg.settings.commands import document_options, validate_options
from tempreg.settings.evaluation import AttackOptions, AttackPeriodOptions
from tempreg.settings.keywords import AttackKeywords
from tempreg.settings.recipe import Recipe, VotingOptions
from tempreg.settings.runtime import RuntimeOptions


@document_options("attack")
def attack(
    data: Data,
    output: str | Path | None = None,
    *,
    reference: Data | None = None,
    text: ColumnNames | None = None,
    features: ColumnNames | None = None,
    label: str | None = None,
    time: str | None = None,
    **options: Unpack[AttackKeywords],
) -> AttackResult:
    """Run real attacks on a copy of the rows, against an undefended model and each defence.

    Parameters
    ----------
    data : path, list of paths or DataFrame
        Labelled, dated rows: files, directories, globs or URLs.
    output : path, optional
        A file for the trials, in the format that its suffix names.
    reference : path or DataFrame, optional
        Trusted rows. Each source is weighted by how much its rows resemble them.
    text, features : str or list of str, optional
        The columns to predict from: text, and numbers, categories or embeddings.
    label, time : str, optional
        The column of labels, and the column of dates or times that puts each row in a period.
    **options
        See docs/options.md, or ``help()`` on this function, which lists each one.

    Returns
    -------
    AttackResult
        A trial for each attack, budget and defence. Its `ok` is false if a certificate failed.

    Examples
    --------
    >>> tempreg.attack("tickets.csv", text="text", label="team", time="date", attack="flood")
    """
    explicit_options = validate_options(
        "attack", options, text=text, features=features, label=label, time=time
    )
    destination = None if output is None else resolve_destination(output, inputs=[data, reference])
    attack_options = AttackOptions.from_options(explicit_options)
    range_options = AttackPeriodOptions.from_options(explicit_options)
    voting = VotingOptions.from_options(explicit_options)
    runtime = RuntimeOptions.from_options(explicit_options)
    requested = Recipe.from_options(explicit_options)
    requested.check_learner_options()
    requested.check_reference(reference)
    dataset = read_dataset(data, requested)
    plan = AttackPlan.from_options(dataset, attack_options, range_options, voting)
    recipe = pin(dataset.schema) if dataset.schema.text else dataset.schema
    encoder = Encoder(recipe, runtime)
    reference_rows = None if reference is None else read_labelled(reference, recipe)

    params = dict(recipe) | dict(voting) | dict(attack_options) | dict(range_options)
    params["until"] = str(plan.until)
    writer = nullcontext(None) if destination is None else open_table_writer(destination)
    with writer as write, start_standalone_run("attack", params) as run:
        run.log_dataset(dataset)
        if reference_rows is not None:
            reference_rows = FeatureCache(encoder).encode(reference_rows)
        rows = AttackRows(dataset, [*plan.periods, plan.until + 1], encoder, plan, reference_rows)
        test_rows, is_scored = rows.select_test_rows()
        plan.check_memory(rows.clean, recipe.coverage)
        retrainer = Retrainer(rows, plan.until, recipe, voting, runtime, reference_rows)
        defences = retrainer.defences
        evaluator = TrialEvaluator(test_rows.features, test_rows.labels, defences)
        evaluators = dict.fromkeys(plan.attacks, evaluator)
        if recipe.text and (backdoors := {"backdoor", "vendor"} & evaluators.keys()):
            texts = insert_trigger(dataset[test_rows.period].features.take(is_scored), plan.goal)
            trigger_evaluator = TrialEvaluator(encoder.encode(texts), test_rows.labels, defences)
            evaluators |= dict.fromkeys(backdoors, trigger_evaluator)
        trials: list[AttackTrial] = []
        for name in plan.attacks:
            trials += _run_trials(name, plan, retrainer, evaluators[name])
        result = AttackResult(
            period=str(test_rows.period),
            rows=len(test_rows),
            target=plan.goal.target,
            accuracy={defence: evaluator.compute_clean_accuracy(defence) for defence in defences},
            trials=trials,
            notes=list(_generate_notes(dataset, retrainer)),
            run_id=run.id,
        )
        run.log_metrics({"certified_changed": result.certified_changed})
        run.log_text(result.model_dump_json(indent=1), "attack.json")
        if write:
            write(pa.Table.from_pylist([trial.model_dump() for trial in trials]))
    return result


def _run_trials(
    name: str, plan: AttackPlan, retrainer: Retrainer, evaluator: TrialEvaluator
) -> Iterator[AttackTrial]:
    target = normalize_label(plan.goal.target)
    target_label = {"flip": None, "delete": None, "invent": INVENTED_LABEL}.get(name, target)
    scenarios = plan.get_scenarios(name)
    for scenario, defences in zip(scenarios, retrainer.retrain(name, scenarios), strict=True):
        for defence, ensemble in defences.items():
            yield evaluator.evaluate_trial(name, target_label, scenario, defence, ensemble)


def _generate_notes(dataset: Dataset[Recipe], retrainer: Retrainer) -> Iterator[str]:
    yield dataset.schema.describe_reading()
    yield from dataset.notes
    if len(dataset.rejected_rows):
        yield dataset.rejected_rows.summary()
    yield f"The pooled model is {retrainer.pooled_description}; 'undefended' is the newest head."
    for defence, ensemble in retrainer.defences.items():
        voter_count = len(ensemble.voting_columns)
        head_count = len(ensemble.columns)
        if defence not in BASELINES and voter_count < head_count:
            yield f"{defence}: {voter_count} of {head_count} heads vote before any attack."


class TrialEvaluator:
    """Compares poisoned with clean defences on the test rows. Each head votes on them once."""

    def __init__(self, features: Features, true_labels: CategoricalColumn, clean: Defences) -> None:
        self._features = features
        self._head_outputs = dict[Head, NDArray[Any]]()
        self._label_codes: dict[str, int] = {}
        # A detector maps every label but the positive one to its negative label.
        self._resolve_label = clean[VOTE].resolve_label
        self._true_labels = self._encode_labels(true_labels.names)[true_labels.codes]
        self._clean_predictions = {
            name: self._predict(ensemble) for name, ensemble in clean.items()
        }

    def compute_clean_accuracy(self, defence: str) -> float:
        """Return the accuracy of `defence` without an attack."""
        return compute_fraction(self._clean_predictions[defence][0] == self._true_labels) or 0.0

    def evaluate_trial(
        self,
        attack: str,
        target_label: str | None,
        scenario: Scenario,
        defence: str,
        poisoned: Ensemble,
    ) -> AttackTrial:
        """Evaluate an attack that promotes `target_label`, or any wrong label if that is None."""
        before, values_before, certificates = self._clean_predictions[defence]
        after, values_after, _ = self._predict(poisoned)
        if target_label is None:
            is_success = (after != self._true_labels)[before == self._true_labels]
        else:
            target_code = self._encode_labels((target_label,))[0]
            is_attackable = (before != target_code) & (self._true_labels != target_code)
            is_success = after[is_attackable] == target_code
        certified = np.zeros(len(before), np.bool_)
        if defence not in BASELINES and scenario.threat in certificates._fields:
            certified = is_certified(certificates, {scenario.threat: scenario.budget})
        return AttackTrial(
            attack=attack,
            threat=scenario.threat,
            budget=scenario.budget,
            first_period=str(scenario.poisoned_periods[0]),
            defence=defence,
            success=compute_fraction(is_success) or 0.0,
            accuracy=compute_fraction(after == self._true_labels) or 0.0,
            changed=int((after != before).sum()),
            certified=int(certified.sum()),
            certified_changed=int((certified & (values_after != values_before)).sum()),
        )

    def _predict(
        self, ensemble: Ensemble
    ) -> tuple[NDArray[np.int32], NDArray[Any], AnyCertificates]:
        """Return each row's label code, its predicted value, and its certificates."""
        self._head_outputs |= compute_outputs_by_head(
            [ensemble], self._features, skipped_heads=self._head_outputs
        )
        outputs = ensemble.assemble_outputs(self._head_outputs, len(self._features))
        certificates = ensemble.certify_votes(ensemble.convert_to_votes(outputs))
        codes = np.append(self._encode_labels(ensemble.labels), np.int32(-1))
        values = map(int, ensemble.labels) if ensemble.integer_labels else ensemble.spellings
        predictions = np.array([*values, None], object)[certificates.label]
        return codes[certificates.label], predictions, certificates

    def _encode_labels(self, labels: tuple[str, ...]) -> NDArray[np.int32]:
        """Return codes that all ensembles share, since their label orders differ."""
        names = (normalize_label(self._resolve_label(label) or "") for label in labels)
        codes = [self._label_codes.setdefault(name, len(self._label_codes)) for name in names]
        return np.array(codes, np.int32)
