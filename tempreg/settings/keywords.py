"""The types of each function's ``**options``. None means not given.

Generated from tempreg/settings by `python -m tests.project.generate`. Do not edit.
"""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, TypedDict


class _DatasetSchema(TypedDict, total=False):
    features_except: str | Iterable[str] | None
    """Take as features all columns except these, or '' for all. The text, label, time, source
    and id are never taken. The first run stores the list.
    """
    source: str | None
    """The column that says where each row came from. Sources that differ from most others are
    left out of training.
    """
    id: str | None
    """The column that identifies a row. Repeated rows count once, and 'tempreg forget' needs
    it.
    """
    labels: str | int | Iterable[str | int] | None
    """Every possible label. The earlier one wins a tied vote, and rows with any other label
    are set aside.
    """
    positive: str | int | None
    """Train a detector of this label, against all others. Each prediction then has a score
    from 0 to 1.
    """
    negative: str | int | None
    """What a detector calls all other rows. By default the only other label, or else 'not' and
    the positive label.
    """
    source_groups: int | str | Iterable[str] | None
    """Train each period's heads on this many separate groups of sources, and certify each
    prediction against dishonest sources. A list of sources gives each its own group, and
    sets the rows of any other aside.
    """
    period: Literal["hour", "day", "week", "month", "quarter", "year", "index"] | None
    """The length of a period. One small model, a head, is trained for each. Default: 'month'."""
    timezone: str | None
    """Time zone in which periods begin and end. Default: 'UTC'."""
    categorical: str | Iterable[str] | None
    """The features that are categories, or '' for none. Inferred on the first run."""
    boolean_features: str | Iterable[str] | None
    """The categories in which true, t, yes, y and 1 are one value, as are their opposites, or
    '' for none. Inferred on the first run.
    """
    datetime_features: str | Iterable[str] | None
    """The features that are dates or timestamps, or '' for none. Inferred on the first run."""
    duration_features: str | Iterable[str] | None
    """The features that are durations or times of day, or '' for none. Inferred on the first
    run.
    """
    embedding_width: int | None
    """Length of each embedding, or 0. Inferred on the first run."""
    embedding_column: str | None
    """Which of several features holds the embeddings. Inferred on the first run."""
    integer_labels: bool | None
    """Whether labels are whole numbers. By default, the heads vote on it."""
    skip_multi_label: bool | None
    """Train on the rows that have one label, however many rows have several. Default: False."""
    repeats: Literal["drop", "keep"] | None
    """What to do with a row that several files contain: drop the copies, for overlapping
    exports, or keep them, for the parts of one table. By default the rows of each period
    and source group decide.
    """
    reading_rules: int | None
    """The version of the rules that turn cells into rows. Pinned to the newest on the first
    run. Models of formats 1 and 2 keep version 1, which recognises their rows.
    """


class _TrainingOptions(TypedDict, total=False):
    coverage: int | None
    """How many consecutive periods each head trains on. With more, heads see more rows, and
    one poisoned period affects more heads. Default: 1.
    """
    train_on_reference: bool | None
    """With --reference: every head also trains on those rows, and takes on their mix of
    labels. They must be a recent, random sample. Default: False.
    """


class _VotingOptions(TypedDict, total=False):
    size: int | None
    """How many of the newest heads vote. A larger vote survives more poisoned periods, and
    follows change more slowly. Default: 12.
    """
    lag: int | None
    """How many of the newest periods to keep out of the vote, so that fresh poison has no
    effect yet. Default: 0.
    """
    filter_periods: bool | None
    """Leave out of the vote the heads whose periods differ from most others. Default: False."""
    threshold: float | None
    """With --positive: a row is positive if its score is above this. A row as risky as the
    average scores about 0.5. Changing it retrains nothing. Default: 0.5.
    """


class _PeriodRangeOptions(TypedDict, total=False):
    until: str | int | None
    """Last period to train on. By default, the last finished one."""
    since: str | int | None
    """Also train heads for the older periods from this one on. You vouch that their rows were
    not backdated.
    """
    allow_partial: bool | None
    """Seal periods that look incomplete, instead of waiting for more rows. Later updates do
    not change a sealed period. Default: False.
    """
    full_scan: bool | None
    """Read the rows from before the vote's first period too, where the source could skip them,
    and report how they differ from the sealed ones. Default: False.
    """


class _LateRowOptions(TypedDict, total=False):
    settle: int | None
    """How many periods to wait for late rows and labels before training on a finished period.
    Default: 0.
    """
    late_rows: Literal["report", "arrival"] | None
    """What to do with new rows of periods that are already sealed: report only counts them,
    and arrival trains on them in the period in which they arrive. Default: 'report'.
    """


class _PackagingOptions(TypedDict, total=False):
    bundle_encoder: bool | None
    """Copy the encoder into each deployment, for hosts with no model hub. Default: False."""


class _GateOptions(TypedDict, total=False):
    min_accuracy: float | None
    """Promote only with at least this accuracy, from 0 to 1. Default: 0."""
    min_recall: str | Iterable[str] | None
    """Promote only with at least this recall of a label, such as spam=0.9. A detector needs
    only the share.
    """
    min_precision: str | Iterable[str] | None
    """Promote only with at least this precision of a label, such as spam=0.9."""
    require: str | Iterable[str] | None
    """Promote only if enough rows are both right and certified. earliness=3:0.4 asks that 40%
    survive poisoning of the last 3 periods.
    """
    min_pr_auc: float | None
    """For a detector: promote only with at least this area under the precision-recall curve.
    Default: 0.
    """
    max_false_positive_rate: float | None
    """For a detector: the largest allowed share of negative rows that it flags. Default: 1."""
    min_certified_recall: str | Iterable[str] | None
    """For a detector: periods=2:0.2 asks that 20% of the positive rows are found and would be
    found with any 2 periods poisoned.
    """
    max_drop: float | None
    """The largest allowed drop from the champion's accuracy, or a detector's PR-AUC, from 0 to
    1. By default 0.02 plus three standard errors.
    """
    max_changed: float | None
    """The largest allowed share of predictions that differ from the champion's, from 0 to 1.
    Default: 1.
    """
    max_untrusted: int | None
    """The largest allowed number of heads whose periods differ from most others. By default,
    no limit.
    """


class _PromotionOptions(TypedDict, total=False):
    alias: str | None
    """The MLflow alias that a promoted version gets. Default: 'champion'."""
    force: bool | None
    """Promote even if the gate refuses. Needs --reason. Default: False."""
    reason: str | None
    """Why, for the model's history."""


class _EncoderOptions(TypedDict, total=False):
    encoder: str | None
    """A transformers text model, by name or directory. Default: 'sentence-transformers/all-
    MiniLM-L6-v2'.
    """
    revision: str | None
    """The encoder's revision. Pinned on the first run."""
    encoder_digest: str | None
    """The digest of the encoder's files, which every host checks before it loads them. Pinned
    on the first run.
    """
    pooling: Literal["mean", "first", "last", "max"] | None
    """How a text's tokens become one vector. By default, as the model declares."""
    prompt: str | None
    """Put before every text, such as 'query: ' for E5. By default, as the model declares."""
    encoder_rules: int | None
    """Which of the encoder's own settings are followed: 2 follows or refuses each, and 1
    ignores some, as models of format 1 do. Pinned to the newest on the first run.
    """


class _LearnerOptions(TypedDict, total=False):
    learner: Literal["lda", "logistic", "adamw", "trees"] | Any | None
    """How each head is fitted: lda, logistic, adamw, trees, or your own scikit-learn
    classifier, as package.module:factory or in Python as the estimator itself. By default
    trees for tables of up to 128 columns, and lda for wider ones, text and embeddings, or
    if you set one of its options.
    """
    min_rows: int | None
    """A head with fewer training rows than this does not vote. Default: 5."""
    standardize: bool | None
    """Scale each dimension of an embedding by its own deviation, as other numbers always are.
    By default, only adamw does.
    """
    balance: bool | None
    """Give every label the same total weight. By default, only adamw does."""
    shrinkage: float | None
    """lda: how far correlations are discounted. By default, more with fewer rows."""
    prior_weight: float | None
    """lda: how strongly common labels are favoured."""
    regularization: float | None
    """logistic: strength of the penalty on large weights."""


class _FilterOptions(TypedDict, total=False):
    source_filter: Literal["consensus", "pairwise"] | None
    """How sources are judged. consensus drops those whose labels the others contradict.
    pairwise drops those that are far from most others, even honest specialists. It is
    implied by --discrepancy, --compare, --source-tolerance, --source-threshold and --min-
    source-rows. Default: 'consensus'.
    """
    discrepancy: Literal["cross-fitted", "flip"] | None
    """How the distance between two sources or periods is estimated. flip needs far more rows
    than features. Default: 'cross-fitted'.
    """
    compare: Literal["joint", "matched"] | None
    """What counts as a difference. joint includes a different mix of labels. matched ignores
    the mix, and so misses more attacks. Default: 'joint'.
    """
    source_tolerance: float | None
    """How far apart honest sources may be beyond sampling noise, from 0 to 1. Default: 0.05."""
    period_tolerance: float | None
    """How far apart honest periods may be beyond sampling noise, from 0 to 1. Default: 0.2."""
    source_threshold: Literal["sampling", "theory"] | float | None
    """The distance below which two sources count as alike: sampling (the tolerance plus three
    standard errors), theory (the VC bound), or a number. Default: 'sampling'.
    """
    period_threshold: Literal["sampling", "theory"] | float | None
    """The distance below which two periods count as alike, written as for --source-threshold.
    Default: 'sampling'.
    """
    min_source_rows: int | None
    """Sources with fewer rows are judged together, and their likeness to another source does
    not help it to be trusted. Default: 100.
    """
    reference_penalty: float | None
    """With --reference, a larger value spreads the weight over more sources. Default: 6.0."""


class _ParseOptions(TypedDict, total=False):
    time_format: str | None
    """A pattern such as %d/%m/%Y, or one of iso, day-first, month-first, spreadsheet, sas,
    epoch-s, epoch-ms, epoch-us, epoch-ns. Inferred on the first run.
    """
    decimal: Literal[".", ","] | None
    """Decimal mark of the features. Inferred on the first run."""


class _InputOptions(TypedDict, total=False):
    query: str | None
    """The SELECT statement that gives the rows, when --data is a database's URL. On the
    command line, @FILE reads it from a file.
    """


class _DecodingOptions(TypedDict, total=False):
    encoding: str | None
    """Encoding of this run's text files, such as cp1252. Default: 'utf-8'."""
    quote_escape: Literal["double", "backslash"] | None
    """How a quoted CSV cell escapes a quote: double for "", or backslash for \" as Spark
    writes it. Without it, a row that is valid both ways refuses the file.
    """
    records: str | None
    """The key or dotted path of the list of rows, in a .json file that holds an object."""


class _RuntimeOptions(TypedDict, total=False):
    device: str | None
    """Where to compute: auto, cpu, cuda or cuda:N. Default: 'auto'."""
    threads: int | None
    """Threads to use. By default, one for each core allowed."""
    engine: Literal["local", "ray"] | None
    """local uses this machine, and ray spreads the periods over the cluster that RAY_ADDRESS
    names. Default: 'local'.
    """
    precision: Literal["auto", "full"] | None
    """auto encodes with 16-bit products where they are faster; full uses float32. Default:
    'auto'.
    """
    batch_tokens: int | None
    """Tokens encoded at once. By default a few hundred, or 32,768 on a GPU."""
    allow_types: str | Iterable[str] | None
    """Types, modules or packages that your own estimator may load from the registry, such as
    xgboost. The variable TEMPREG_ALLOW_TYPES does the same.
    """


class _PredictOptions(TypedDict, total=False):
    min_earliness: int | None
    """Withhold a prediction unless it survives poisoning of this many of the most recent
    periods. Default: 0.
    """
    min_duration: int | None
    """Withhold a prediction unless it survives poisoning of any this many periods in a row.
    Default: 0.
    """
    min_periods: int | None
    """Withhold a prediction unless it survives poisoning of any this many periods. Default: 0."""
    min_sources: int | None
    """With source groups: withhold a prediction unless it survives any this many dishonest
    sources. Default: 0.
    """
    lost_sources: int | None
    """With source groups: give radii in time and score bounds that hold even if this many
    sources are dishonest in every period as well. Default: 0.
    """
    threshold: float | None
    """For a detector: use this threshold and not the stored one."""
    score_bounds: str | None
    """For a detector: add score_low and score_high, between which the score stays under a
    threat such as duration=2, earliness=3, periods=2 or sources=1.
    """
    details: bool | None
    """Add vote share, runner-up and class scores, which are not certified. Default: False."""


class _AliasOptions(TypedDict, total=False):
    alias: str | None
    """The MLflow alias that a published copy gets, or that a server follows. Default:
    'champion'.
    """


class _ServeOptions(TypedDict, total=False):
    host: str | None
    """The address to listen on. The server has no authentication, so put a proxy in front of
    any other. Default: '127.0.0.1'.
    """
    port: int | None
    """The port to listen on. Default: 5001."""
    max_request_bytes: int | None
    """Refuse a request whose body is larger than this. Default: 8000000."""
    max_request_rows: int | None
    """Refuse a request that has more rows than this. Default: 10000."""
    max_unpacked_bytes: int | None
    """Refuse a request whose numbers, categories and texts take more memory than this once
    decoded. Decoding may use 8 times as much. Default: 32000000.
    """
    max_response_bytes: int | None
    """Refuse a request whose response would be larger than this. Default: 64000000."""
    max_request_seconds: float | None
    """Refuse a request that takes longer than this to decode or compute. Default: 120."""


class _AttackPeriodOptions(TypedDict, total=False):
    until: str | int | None
    """Last period to train on; the next is predicted. By default, the last finished period
    with rows is predicted.
    """


class _BacktestObjective(TypedDict, total=False):
    want: str | Iterable[str] | None
    """The threat to choose a setting for, such as earliness=6,duration=3 or sources=1. By
    default, any one poisoned period and, with source groups, any one source.
    """
    metric: Literal["accuracy", "per-class"] | None
    """What a classifier is judged by. By default accuracy, or its mean over the labels if one
    label has 80% of the rows.
    """
    false_positive_rate: float | None
    """With --positive: choose the threshold that flags this share of the negative rows.
    Default: 0.05.
    """
    threshold: float | None
    """With --positive: test this threshold, and choose none."""
    baseline_span: int | None
    """How many periods the pooled baseline trains on. By default, as many as did best before
    the first test period.
    """
    current_predictions: str | None
    """A column with your current model's predictions, to compare with. For a detector, labels
    or scores.
    """


class _BacktestGrid(TypedDict, total=False):
    coverage: int | Iterable[int] | None
    """Periods that each head trains on, such as 1,3. Default: (1,)."""
    size: int | Iterable[int] | None
    """Heads in the vote. Default: (6, 12, 24)."""
    lag: int | Iterable[int] | None
    """Newest periods kept out of the vote. Default: (0,)."""
    learner: Any | Iterable[Any] | None
    """Learners to compare, each as for update, such as lda,logistic."""
    group_counts: int | Iterable[int] | None
    """Numbers of source groups to compare, such as 1,5,9, where 1 is no groups. Needs
    --source.
    """
    filter_periods: bool | None
    """Leave out of the vote the heads whose periods differ from most others. Default: False."""


class _BacktestPeriodOptions(TypedDict, total=False):
    start: str | int | None
    """First period to predict. By default, the later half are predicted."""
    since: str | int | None
    """Ignore the rows before this period."""
    until: str | int | None
    """Ignore the rows after this period. By default, the last finished one."""


class _TrainingOptionsBacktest(TypedDict, total=False):
    train_on_reference: bool | None
    """With --reference: every head also trains on those rows, and takes on their mix of
    labels. They must be a recent, random sample. Default: False.
    """


class _LearnerOptionsBacktest(TypedDict, total=False):
    min_rows: int | None
    """A head with fewer training rows than this does not vote. Default: 5."""
    standardize: bool | None
    """Scale each dimension of an embedding by its own deviation, as other numbers always are.
    By default, only adamw does.
    """
    balance: bool | None
    """Give every label the same total weight. By default, only adamw does."""
    shrinkage: float | None
    """lda: how far correlations are discounted. By default, more with fewer rows."""
    prior_weight: float | None
    """lda: how strongly common labels are favoured."""
    regularization: float | None
    """logistic: strength of the penalty on large weights."""


class _AttackOptions(TypedDict, total=False):
    attack: (
        Literal["flip", "flood", "backdoor", "delete", "invent", "vendor", "adaptive"]
        | Iterable[Literal["flip", "flood", "backdoor", "delete", "invent", "vendor", "adaptive"]]
        | None
    )
    """Attacks to mount. By default, all that the data allows."""
    earliness: int | None
    """Poison the last 1, 2, ... up to this many periods. Without --duration, by default as
    many as a unanimous vote survives.
    """
    duration: int | None
    """Poison 1, 2, ... up to this many consecutive periods: the oldest, the middle ones and
    the newest.
    """
    vendors: int | None
    """For the attacks vendor and adaptive: let 1, 2, ... up to this many of the largest
    sources poison every period. Default: 2.
    """
    target: str | int | None
    """Label that the attacker promotes. By default the second most common, or for a detector
    the commonest one that it does not flag.
    """
    phrase: str | None
    """The backdoor's text. Default: 'per the cobalt protocol'."""
    flood_factor: int | None
    """Copies of each row that a flood adds. Default: 100."""


class _TrustOptions(TypedDict, total=False):
    since: str | int | None
    """With --time, ignore the rows before this period."""
    until: str | int | None
    """With --time, ignore the rows after this period."""


class _VoteColumnOptions(TypedDict, total=False):
    heads: str | Iterable[str] | None
    """The heads' columns, oldest first. By default, all the others in order."""
    keep: str | Iterable[str] | None
    """Columns to copy to the output, such as an id."""
    truth: str | None
    """A column of true labels. The summary then counts only right answers."""


class _CertifyOptions(TypedDict, total=False):
    classes: int | None
    """The number of labels, if they are the whole numbers from 0."""
    labels: str | int | Iterable[str | int] | None
    """Every possible label. The earlier one wins a tied vote."""
    coverage: int | None
    """Periods that each head trained on. Default: 1."""
    lag: int | None
    """How many periods have passed since the newest head's last period. Default: 0."""
    groups: int | None
    """Each period has this many heads side by side, one for each group of sources. Each row
    then also gets the number of sources that cannot change it.
    """
    lost_sources: int | None
    """With --groups: give radii in time that hold even if this many sources are dishonest in
    every period as well. Default: 0.
    """
    distances: str | Path | None
    """A .npy matrix of distances between heads. Only trusted heads vote."""
    threshold: float | str | Path | None
    """The distance below which two heads count as alike: a number, or a .npy matrix."""
    threads: int | None
    """Threads to use. By default, one for each core allowed."""


class _DeviceCheckOptions(TypedDict, total=False):
    rows: int | None
    """Rows in each of three periods. Default: 2000."""


class UpdateKeywords(
    _DatasetSchema,
    _TrainingOptions,
    _VotingOptions,
    _PeriodRangeOptions,
    _LateRowOptions,
    _PackagingOptions,
    _GateOptions,
    _PromotionOptions,
    _EncoderOptions,
    _LearnerOptions,
    _FilterOptions,
    _ParseOptions,
    _InputOptions,
    _DecodingOptions,
    _RuntimeOptions,
):
    """The options of ``update``."""


class TrainKeywords(
    _DatasetSchema,
    _TrainingOptions,
    _VotingOptions,
    _PeriodRangeOptions,
    _LateRowOptions,
    _EncoderOptions,
    _LearnerOptions,
    _FilterOptions,
    _ParseOptions,
    _InputOptions,
    _DecodingOptions,
    _RuntimeOptions,
):
    """The options of ``train``."""


class DeployKeywords(_VotingOptions, _PackagingOptions, _RuntimeOptions):
    """The options of ``deploy``."""


class PromoteKeywords(_GateOptions, _PromotionOptions, _DecodingOptions, _RuntimeOptions):
    """The options of ``promote``."""


class PredictKeywords(_PredictOptions, _InputOptions, _DecodingOptions, _RuntimeOptions):
    """The options of ``predict``."""


class ServeKeywords(_AliasOptions, _ServeOptions, _RuntimeOptions):
    """The options of ``serve``."""


class PublishKeywords(_AliasOptions):
    """The options of ``publish``."""


class VerifyKeywords(_RuntimeOptions):
    """The options of ``verify``."""


class RevokeKeywords(_DecodingOptions, _RuntimeOptions):
    """The options of ``revoke``."""


class AmendKeywords(
    _PromotionOptions, _ParseOptions, _InputOptions, _DecodingOptions, _RuntimeOptions
):
    """The options of ``amend``."""


class ForgetKeywords(_PromotionOptions, _DecodingOptions, _RuntimeOptions):
    """The options of ``forget``."""


class RelabelKeywords(_PromotionOptions, _RuntimeOptions):
    """The options of ``relabel``."""


class RebuildKeywords(
    _TrainingOptions,
    _VotingOptions,
    _PromotionOptions,
    _EncoderOptions,
    _LearnerOptions,
    _FilterOptions,
    _ParseOptions,
    _InputOptions,
    _DecodingOptions,
    _RuntimeOptions,
):
    """The options of ``rebuild``."""


class DemoKeywords(
    _AttackPeriodOptions,
    _DatasetSchema,
    _EncoderOptions,
    _ParseOptions,
    _InputOptions,
    _DecodingOptions,
    _RuntimeOptions,
):
    """The options of ``demo``."""


class BacktestKeywords(
    _BacktestObjective,
    _BacktestGrid,
    _BacktestPeriodOptions,
    _DatasetSchema,
    _TrainingOptionsBacktest,
    _EncoderOptions,
    _LearnerOptionsBacktest,
    _FilterOptions,
    _ParseOptions,
    _InputOptions,
    _DecodingOptions,
    _RuntimeOptions,
):
    """The options of ``backtest``."""


class AttackKeywords(
    _AttackOptions,
    _AttackPeriodOptions,
    _VotingOptions,
    _DatasetSchema,
    _TrainingOptions,
    _EncoderOptions,
    _LearnerOptions,
    _FilterOptions,
    _ParseOptions,
    _InputOptions,
    _DecodingOptions,
    _RuntimeOptions,
):
    """The options of ``attack``."""


class TrustKeywords(
    _DatasetSchema,
    _TrustOptions,
    _EncoderOptions,
    _FilterOptions,
    _ParseOptions,
    _InputOptions,
    _DecodingOptions,
    _RuntimeOptions,
):
    """The options of ``trust``."""


class CertifyKeywords(_VoteColumnOptions, _CertifyOptions, _DecodingOptions):
    """The options of ``certify``."""


class CheckDeviceKeywords(_DeviceCheckOptions, _RuntimeOptions):
    """The options of ``check-device``."""


class LoadKeywords(_RuntimeOptions):
    """The options of ``load``."""


class PredictorPredictKeywords(_PredictOptions):
    """The options of ``Predictor.predict``."""


class DiscrepancyMatrixKeywords(_EncoderOptions, _FilterOptions, _RuntimeOptions):
    """The options of ``discrepancy_matrix``."""
