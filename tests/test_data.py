import itertools

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import eaic_jax as eaic
from tests import nets

X, Y = nets.regression(50)
MODEL = eaic.from_function(nets.linear, {"w": jnp.arange(6.0), "b": jnp.ones(())}, "gaussian")


def log_likelihood(data):
    return eaic.score(MODEL, data).log_likelihood


def test_any_form_of_the_same_data_gives_one_likelihood():
    def refilled():
        x, y = np.empty((10, 6), "f"), np.empty(10)
        for start in range(0, 50, 10):
            x[:], y[:] = X[start : start + 10], Y[start : start + 10]
            yield x, y

    def shuffled(rng=np.random.default_rng(0)):  # noqa: B008
        return ((X[rows], Y[rows]) for rows in np.array_split(rng.permutation(50), 4))

    cuts = list(itertools.pairwise([0, 1, 1, 18, 50]))
    forms = [
        eaic.Data(X.tolist(), Y.tolist()),
        eaic.Data(list(X), list(Y)),
        eaic.Data(pd.DataFrame(X).astype({0: object}), Y),
        eaic.Data(pd.DataFrame(X), pd.Series(Y)),
        eaic.Data(jnp.asarray(X), jnp.asarray(Y), weights=np.ones(50, bool)),
        eaic.Data(X.astype(">f8"), Y.astype(">f4")),
        eaic.Data.from_batches(lambda: [[X[a:b], Y[a:b], np.ones(b - a)] for a, b in cuts]),
        eaic.Data.from_batches(lambda: (eaic.Data(X[a : a + 25], Y[a : a + 25], offset=0) for a in (0, 25))),
        eaic.Data.from_batches(refilled),
        eaic.Data.from_batches(shuffled),
    ]
    assert [log_likelihood(data) for data in forms] == pytest.approx([log_likelihood(eaic.Data(X, Y))] * len(forms))


def test_changing_y_afterwards_changes_nothing():
    y = Y.copy()
    data = eaic.Data(X, y)
    before = log_likelihood(data)
    y += 1
    assert log_likelihood(data) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((X[:0], Y[:0]), "empty"),
        ((X, Y, np.zeros(50)), "Every weight is 0"),
        ((X, Y[:49]), "49 rows.*same length"),
        (({"a": X, "b": X[:3]}, Y), r"x\['b'\] has shape \(3, 6\)"),
        ((None, Y), "x is empty"),
        ((X, 1.0), "single number"),
        ((X, np.ma.masked_less(Y, 0)), "masked values"),
        ((X, ["cat"] * 50), "Encode text"),
        ((X[:2], [[1], [1, 2]]), "rectangular"),
        ((X, np.where(np.arange(50) == 7, np.nan, Y)), r"y\[7\] is nan"),
        ((X, Y, -np.ones(50)), r"weights\[0\] is -1.*negative"),
        ((X, Y, np.full(50, np.nan)), "weights.*finite"),
        ((X, Y, np.ones(6)), r"weights has shape \(6,\)"),
        ((X, Y, None, np.full(50, np.inf)), "offset.*finite"),
        ((X, Y, None, None, 2.5), "trials.*whole"),
    ],
)
def test_bad_data(arguments, message):
    with pytest.raises(eaic.EAICError, match=message):
        eaic.Data(*arguments)


def test_a_one_shot_iterator_is_refused():
    once = iter([(X, Y)])
    with pytest.raises(eaic.EAICError, match="one-shot iterator"):
        eaic.Data.from_batches(once)
    data = eaic.Data.from_batches(lambda: once)
    with pytest.raises(eaic.EAICError, match="one-shot iterator"):
        log_likelihood(data)


@pytest.mark.parametrize(
    ("batches", "message"),
    [
        (lambda i: [(X[i:], Y[i:])], "number of observations"),
        (lambda i: itertools.repeat((X, Y)) if i else [(X, Y)], "number of observations"),
        (lambda i: [(X, Y + i)], "response y"),
        (lambda i: [(X, Y, np.full(50, 1 + i))], "weights"),
        (lambda i: [(X + i, Y)], "values of x"),
        (lambda i: [(X, np.roll(Y, i))], "pairing with y"),
        (lambda i: [(np.full((2, t, 6), i), np.ones((2, t))) for t in (3, 5)], "values of x"),
    ],
)
@pytest.mark.parametrize("verb", [eaic.score, eaic.train])
def test_passes_that_differ_are_refused(batches, message, verb):
    passes = itertools.count()
    data = eaic.Data.from_batches(lambda: batches(next(passes)))
    with pytest.raises(eaic.EAICError, match=f"passes differ.*{message}"):
        verb(MODEL, data)


@pytest.mark.parametrize(
    ("loader", "message"),
    [
        (list, "empty"),
        (lambda: None, "NoneType"),
        (lambda: [X], "Batch 0: got a ndarray"),
        (lambda: [(X, Y), (X, Y[1:])], "Batch 1: x"),
    ],
)
def test_bad_loaders(loader, message):
    with pytest.raises(eaic.EAICError, match=message):
        eaic.Data.from_batches(loader)
