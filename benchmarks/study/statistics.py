"""How well a criterion orders one task's models, with 95% bootstrap intervals."""

import numpy as np

from benchmarks.study.tasks import AXES

RESAMPLES = 2000


def _signs(values):
    return np.greater.outer(values, values).astype(float) - np.less.outer(values, values)


def _counts(size):
    """How often each of some things is drawn. The first row is the sample itself."""
    return np.vstack([np.ones(size), np.random.default_rng(0).multinomial(size, [1 / size] * size, RESAMPLES)])


def _with_interval(values):
    return values[0], *np.nanquantile(values[1:], [0.025, 0.975])


def _pair_sums(values, truth):
    a, b = _signs(values), _signs(truth)
    return np.stack([a * b, a * a, b * b])


def _tau(sums):
    with np.errstate(invalid="ignore"):
        return np.nan_to_num(sums[0] / np.sqrt(sums[1] * sums[2]))


def pooled_tau(values, truth):
    """Kendall's tau-b over all pairs. Models are resampled."""
    counts = _counts(len(values))
    return _with_interval(_tau(((counts @ _pair_sums(values, truth)) * counts).sum(axis=-1)))


def _sets(axis, models):
    groups = models.groupby(["kind", *(other for other in AXES if other != axis)]).indices.values()
    return [rows for rows in groups if len(rows) > 1]


def tau_along(axis, models, values, truth):
    """The same over the pairs that differ in one thing alone. Sets of such models are resampled."""
    sets = _sets(axis, models)
    sums = np.array([_pair_sums(values[rows], truth[rows]).sum(axis=(1, 2)) for rows in sets])
    return _with_interval(_tau((_counts(len(sums)) @ sums).T))


def _regrets(counts, values, deviances):
    drawn = counts > 0
    picks = np.where(drawn, np.argsort(np.argsort(values, kind="stable")), len(values)).argmin(axis=1)
    return deviances[picks] / np.where(drawn, deviances, np.inf).min(axis=1) - 1


def pooled_regret(values, deviances):
    """How far the pick's held-out deviance is above the best model's, as a share."""
    return _with_interval(_regrets(_counts(len(values)), values, deviances))


def regret_along(axis, models, values, deviances):
    """Its mean over the sets of models that differ in one thing alone."""
    sets = _sets(axis, models)
    each = [_regrets(np.ones((1, len(rows))), values[rows], deviances[rows])[0] for rows in sets]
    return _with_interval(_counts(len(each)) @ each / len(each))


def summary(models, criteria):
    """A record for each criterion, axis and measure, over these models."""
    for name in criteria:
        values = models[name].to_numpy()
        for axis in ("pooled", *AXES):
            for measure, column in (("tau_loss", "loss"), ("tau_error", "error"), ("regret", "deviance")):
                pooled, along = (pooled_regret, regret_along) if measure == "regret" else (pooled_tau, tau_along)
                truth = models[column].to_numpy()
                value, low, high = pooled(values, truth) if axis == "pooled" else along(axis, models, values, truth)
                yield {"criterion": name, "axis": axis, "measure": measure, "value": value, "low": low, "high": high}
