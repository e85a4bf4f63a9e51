"""Real crowd workers, judged by both filters, by crowd-kit's Dawid-Skene and by cleanlab.

The table has the columns worker, item, premise, hypothesis, response and gold. The peers are
installed with ``pip install crowd-kit cleanlab``.
"""

import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict

from tempreg.data.categorical import parse_names
from tempreg.data.features import Features
from tempreg.discrepancy.source_filter import evaluate_sources
from tempreg.encoders import Encoder, pin
from tempreg.settings.recipe import Recipe

GOOD = 0.6
"""A good worker gives the experts' answer more often than this."""


def read_crowd_data(path, runtime):
    """Yield a header, then a row for each method."""
    answers = pd.read_parquet(path)
    questions = answers.drop_duplicates("item").set_index("item").sort_index()
    recipe = pin(Recipe(text="question"))
    none = np.empty((len(questions), 0))
    texts = (questions.premise + " " + questions.hypothesis).to_numpy(object)
    encoded = Encoder(recipe, runtime).encode(Features(none, none, True, texts))
    right = answers.response == answers.gold
    is_good = right.groupby(answers.worker).mean() > GOOD

    def outcome(method, dropped):
        kept = right[~answers.worker.isin(dropped)]
        good = f"{is_good[list(dropped)].sum()} of {is_good.sum()}"
        return method, len(dropped), len(kept), f"{kept.mean():.1%}", good

    yield "method", "workers dropped", "labels kept", "of those right", "good workers dropped"
    yield outcome("keep all", [])
    features = encoded.take(questions.index.get_indexer(answers.item))
    labels, workers = (parse_names(answers[c]).take(slice(None)) for c in ("response", "worker"))
    for rule in ("pairwise", "consensus"):
        weights = evaluate_sources(
            features, labels, workers, recipe.replace(source_filter=rule), runtime
        ).weights
        dropped = np.array(workers.names)[weights == 0]
        yield outcome(rule, dropped)
    # The peers give scores and no verdicts, so each gets two ways to turn one into the other.
    peers = {
        "Dawid-Skene": dawid_skene(answers),
        "cleanlab": run_cleanlab(answers, encoded.numbers),
    }
    for peer, scores in peers.items():
        yield outcome(f"{peer}: as many as consensus", scores.nsmallest(len(dropped)).index)
        yield outcome(f"{peer}: score up to {GOOD}", scores.index[scores <= GOOD])


def dawid_skene(answers):
    """Return each worker's accuracy, as the model estimates it."""
    from crowdkit.aggregation import DawidSkene

    model = DawidSkene(n_iter=100).fit(
        answers.rename(columns={"item": "task", "response": "label"})
    )
    hits = [model.errors_[c].xs(c, level="label") * model.priors_[c] for c in model.priors_.index]
    return pd.concat(hits, axis=1).sum(axis=1)


def run_cleanlab(answers, embeddings):
    """Return each worker's annotator quality, given a classifier's cross-validated beliefs."""
    from cleanlab.multiannotator import get_label_quality_multiannotator, get_majority_vote_label

    table = answers.pivot(index="item", columns="worker", values="response").astype(float)
    majority = get_majority_vote_label(table)
    beliefs = cross_val_predict(LogisticRegression(), embeddings, majority, method="predict_proba")
    quality = get_label_quality_multiannotator(table, beliefs, verbose=False)
    return quality["annotator_stats"].annotator_quality
