import jax
import numpy as np
import optax
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn.linear_model import Ridge

import eaic_jax as eaic
from eaic_jax.fitting.folds import make_folds
from eaic_jax.likelihood.families import FAMILIES
from tests import nets, oracles


def regularized(key):
    return eaic.from_nnx(nets.Regularized(nnx.Rngs(key)), "categorical")


@pytest.mark.parametrize("group_size", [None, 4])
def test_uneven_folds_match_exact_ridge_refits(group_size):
    x, y = nets.regression(83)
    labels, weights = np.array(list("aaabbc") * 14)[:83], (np.arange(83) != 5) * 1.0
    options = {"optimizer": optax.sgd(0.3), "epochs": 150, "batch_size": 83, "group_size": group_size}
    data = eaic.Data(x, np.where(weights, y, np.nan), weights)
    found = eaic.cross_validate(nets.make_linear, data, labels, penalties=[eaic.L2(0.5), eaic.L2(0.01)], **options)
    assert (list(found), found.best) == (["L2(0.01), seed 0", "L2(0.5), seed 0"], "L2(0.01), seed 0")
    x, y, labels, expected = x[weights > 0], y[weights > 0], labels[weights > 0], []
    for strength, result in zip((0.01, 0.5), found.values(), strict=True):
        terms, errors = np.zeros(82), np.zeros(82)
        for held in (labels == label for label in "abc"):
            residuals = y - Ridge(strength * (~held).sum()).fit(x[~held], y[~held]).predict(x)
            terms[held] = stats.norm.logpdf(residuals[held], scale=np.sqrt(np.mean(residuals[~held] ** 2)))
            errors[held] = residuals[held] ** 2
        assert result.pointwise == pytest.approx(terms, abs=1e-4)
        assert (result.standard_error, result.metrics["mse"]) == pytest.approx(
            (82 * stats.sem(terms), errors.mean()), 1e-4
        )
        expected.append(terms)
    gap = expected[0] - expected[1]
    assert found.to_frame()[["difference", "standard_error"]].iloc[1].tolist() == pytest.approx(
        [gap.mean(), stats.sem(gap)], 1e-4
    )
    assert [label.get_text() for label in eaic.plot(found).axes[0].get_yticklabels()] == list(found)


def test_a_fold_is_trained_as_if_its_rows_were_not_there():
    """BatchNorm would let them leak in through a batch, even with no weight."""
    _, x, y = nets.teacher(90)
    found = eaic.cross_validate(regularized, eaic.Data(x, y), 3, epochs=3, batch_size=16, seeds=[7])
    rest = found.folds != 1
    (alone,) = eaic.train(regularized, eaic.Data(x[rest], y[rest]), epochs=3, batch_size=16, seeds=[7]).values()
    member = found.models["no penalty, seed 7, fold 1"]
    for part in (lambda model: model.params, lambda model: model.state["variables"]):
        assert oracles.pooled(part(member)) == pytest.approx(oracles.pooled(part(alone)), abs=1e-6)
    expected = oracles.categorical(alone.predict(x[~rest]), y[~rest])
    assert found["no penalty, seed 7"].pointwise[~rest] == pytest.approx(expected, abs=1e-5)


@given(st.lists(st.integers(0, 3), min_size=7, max_size=60), st.integers(2, 7), st.integers(0, 9))
def test_random_folds_are_even_in_size_and_in_each_class(y, count, seed):
    y = np.array(y)
    folds = make_folds(count, eaic.Data(y, y).in_memory, FAMILIES["categorical"], seed)
    for rows in (y >= 0, *(y == label for label in range(4))):
        assert np.ptp(np.bincount(folds[rows], minlength=count)) <= 1


def test_a_member_that_diverges_ranks_last():
    data = eaic.Data(*nets.regression(40))
    found = eaic.cross_validate(nets.make_linear, data, 2, optimizer=optax.sgd(0.1), penalties=[eaic.L2(1e9), None])
    assert (found.best, found.to_frame()["flag"].iloc[1]) == ("no penalty, seed 0", "diverged")
    assert "nan" not in repr(found)


@pytest.mark.parametrize(
    ("folds", "message"),
    [(1, "at least 2"), (41, "more than the 40"), ([0, 1], "each of the 40"), ([3] * 40, "same label")],
)
def test_bad_folds(folds, message):
    with pytest.raises(eaic.EAICError, match=message):
        eaic.cross_validate(nets.make_linear(jax.random.key(0)), eaic.Data(*nets.regression(40)), folds)


def test_a_loader_is_refused():
    with pytest.raises(eaic.EAICError, match="can't be split"):
        eaic.cross_validate(nets.make_linear, eaic.Data.from_batches(lambda: [nets.regression(40)]))
