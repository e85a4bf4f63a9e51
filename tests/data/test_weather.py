import numpy as np
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from tempreg.data.dataset import read_dataset
from tempreg.ensemble.fitting import fit_head
from tempreg.settings.recipe import Recipe
from tempreg.settings.runtime import RuntimeOptions

COLUMNS = [f"x{n}" for n in range(1, 9)]


def test_linear_head_on_unscaled_measurements_matches_scikit_learn(real_data):
    path = real_data / "weather.csv"
    dataset = read_dataset(
        path, Recipe(features=COLUMNS, label="rain", time="block", period="index")
    )
    recipe = dataset.schema.replace(learner="lda")
    years = dict(list(pd.read_csv(path).groupby("block")))
    head_accuracies = []
    peer_accuracies = []
    for period in list(dataset.counts)[:-1]:
        head = fit_head([dataset[period]], recipe, RuntimeOptions()).head
        test = dataset[period + 1]
        head_accuracies.append(
            np.mean(head.vote(test.features) == test.labels.remap_codes(head.labels))
        )
        old = years[period.ordinal]
        new = years[period.ordinal + 1]
        peer = make_pipeline(StandardScaler(), LogisticRegression()).fit(old[COLUMNS], old["rain"])
        peer_accuracies.append(peer.score(new[COLUMNS], new["rain"]))
    print(f"tempreg {np.mean(head_accuracies):.1%}, scikit-learn {np.mean(peer_accuracies):.1%}")
    assert np.mean(head_accuracies) > np.mean(peer_accuracies) - 0.01
    assert head_accuracies[-1] > peer_accuracies[-1] - 0.01
