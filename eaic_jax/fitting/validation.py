"""`cross_validate`: train's population, with folds as one more axis."""

from collections import defaultdict
from typing import Any

import numpy as np
import optax

from eaic_jax.core.batch import Batch
from eaic_jax.core.data import Data, as_data
from eaic_jax.core.display import read_only
from eaic_jax.core.errors import EAICError, concerning
from eaic_jax.core.files import Location
from eaic_jax.core.model import Model
from eaic_jax.core.progress import progress
from eaic_jax.fitting.folds import make_folds
from eaic_jax.fitting.members import MOST_MEMBERS, make_entries
from eaic_jax.fitting.trainer import Settings, train_entries
from eaic_jax.fitting.validation_results import CrossValidation
from eaic_jax.likelihood.evaluation import Evaluator
from eaic_jax.likelihood.held_out import HeldOut


def _held_out(model: Model, rest: Data | None, fold: Data) -> tuple[np.ndarray, float, float]:
    """Each row's log-likelihood at the training dispersion, and the metric's sum and weight."""
    dispersion = 1.0
    if rest is not None:
        training = Evaluator(model, rest).fit()
        dispersion = float(training.dispersion(training.loss))
    fit = Evaluator(model, fold, measured=True).fit(dispersion)
    return (
        np.nan_to_num(fit.pointwise(dispersion), nan=-np.inf, posinf=-np.inf, neginf=-np.inf),
        fit.measure,
        fit.amount,
    )


def _results(names: list[str], models: Any, batch: Batch, fold_of: np.ndarray, n: int) -> dict[str, HeldOut]:
    family, live = next(iter(models.values())).family, fold_of >= 0
    pointwise, sums = {name: np.full(batch.rows, -np.inf) for name in names}, defaultdict(lambda: np.zeros(2))
    with progress("Validating", len(models)) as advance:
        for fold in range(fold_of.max() + 1):
            held = Data(*batch.take(np.flatnonzero(fold_of == fold)))
            rest = Data(*batch.take(np.flatnonzero(live & (fold_of != fold)))) if family.dispersions else None
            for name in names:
                if not (model := models[f"{name}, fold {fold}"]).diverged:
                    with concerning(f"Model {name!r}, fold {fold}"):
                        pointwise[name][fold_of == fold], *measured = _held_out(model, rest, held)
                    sums[name] += measured
                advance(1)
    results = {}
    for name in names:
        measured = family.metric and np.isfinite(pointwise[name][live]).all()
        metrics = {family.metric: float(sums[name][0] / sums[name][1])} if measured else {}
        results[name] = HeldOut(n, read_only(pointwise[name][live]), metrics)
    return dict(sorted(results.items(), key=lambda item: item[1].loss))


def cross_validate(
    make_model: Any,
    data: Data,
    folds: Any = 5,
    *,
    fold_seed: int = 0,
    optimizer: optax.GradientTransformation | None = None,
    penalties: Any = None,
    seeds: Any = (0,),
    epochs: int = 20,
    batch_size: int | None = None,
    r: float | None = None,
    h: float | None = None,
    group_size: int | None = None,
    checkpoint: Location | None = None,
) -> CrossValidation:
    """Train each penalty and seed without each fold, and score it on that fold.

    Args:
        make_model: As for `train`. A Model that has already seen this data would make the result too good.
        folds: How many, or a label for each row, so that related rows stay together. Random folds each get their
            share of each class.
        fold_seed: Sets the random folds. Keep it the same to compare several calls.

    The other arguments are as for `train`.
    """
    data, settings = as_data(data), Settings.checked(optimizer, epochs, batch_size, r, h, group_size, checkpoint)
    if data.in_memory is None:
        raise EAICError("A loader's rows have no fixed places, so they can't be split. Give eaic.Data(x, y).")
    entries = make_entries(make_model, penalties, seeds)
    fold_of = make_folds(folds, data.in_memory, next(iter(entries.values())).model.family, fold_seed)
    if len(entries) * (count := int(fold_of.max()) + 1) > MOST_MEMBERS:
        raise EAICError(f"{len(entries):,} models x {count:,} folds is over the limit of {MOST_MEMBERS:,} members.")
    members = {f"{name}, fold {i}": entry._replace(fold=i) for name, entry in entries.items() for i in range(count)}
    models = train_entries(members, data, settings, fold_of[fold_of >= 0])
    return CrossValidation(_results(list(entries), models, data.in_memory, fold_of, data.n), read_only(fold_of), models)
