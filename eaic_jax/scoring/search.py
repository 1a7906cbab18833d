"""`find_threshold`: one row of a sweep, without the whole curve.

No observation's loss is negative, so the loss on part of the data bounds the likelihood. A threshold is
dropped once that bound shows that it can't be the answer. The answer itself is evaluated just as `sweep` would.
"""

import math
from typing import Any

import numpy as np

from eaic_jax.core.data import Data
from eaic_jax.core.errors import one_of
from eaic_jax.core.model import Model
from eaic_jax.core.progress import progress
from eaic_jax.core.score import TIE, akaike
from eaic_jax.likelihood.evaluation import MOST_VARIANTS_PER_CALL, Evaluator
from eaic_jax.scoring.curve import Curve, Options
from eaic_jax.scoring.pruning import Row
from eaic_jax.scoring.thresholding import Importance
from eaic_jax.tensors.selection import Patterns

_ROUNDING = 1e-4  # A row's loss may round differently in another batch.
_SCREEN_SHARE = 8
_CHEAP = 2**23  # Parameters x observations.


class _Search:
    def __init__(self, curve: Curve) -> None:
        self.curve = curve
        self.log_likelihoods = np.where(curve.removes_nothing, curve.points.log_likelihood, -np.inf)
        """Of each mask, or minus infinity if it was ruled out or never tried."""
        family = curve.model.family
        # A GLM gets all its masks from one pass, so there is nothing to save by ruling some out.
        self._bounded = family.bounded and not family.has_remainder and not curve.model.forward.is_linear
        self._screen = self._sample(np.argsort(-curve.fit.row_loss), _SCREEN_SHARE)

    def _sample(self, order: np.ndarray, share: int) -> Evaluator | None:
        """An evaluator for the first of these rows, in whole chunks, if the data is large enough to gain."""
        evaluator = self.curve.evaluator
        batch = evaluator.data.in_memory
        if batch is None or not self._bounded:
            return None
        size, _ = evaluator.chunks.plan(batch)
        if len(order) < 3 * size:
            return None
        rows = self.curve.fit.rows[order[: max(len(order) // share // size, 1) * size]]
        sample = evaluator.on(Data(*batch.take(rows)), size)
        sample.keep_chunks()
        return sample

    def in_turns(self, masks: np.ndarray) -> list[np.ndarray]:
        """One mask at a time, unless the model is so cheap that a call costs more than the masks in it."""
        if self.curve.model.forward.is_linear:
            return [masks]
        cheap = self.curve.k * self.curve.fit.n < _CHEAP and self.curve.evaluator.data.in_memory
        size = MOST_VARIANTS_PER_CALL if cheap else 1
        return [masks[start : start + size] for start in range(0, len(masks), size)]

    def evaluate(self, masks: np.ndarray, floors: np.ndarray | float) -> None:
        """Find the masks' log-likelihoods, but for those that turn out to be under their floors.

        The rows that the unpruned model finds hardest hold most of any mask's loss, so they go first.
        """
        curve = self.curve
        ceilings = curve.fit.loss_at(floors) * (1 + _ROUNDING) + TIE if self._bounded else math.inf
        ceilings = np.broadcast_to(ceilings, masks.shape)
        losses, alive = np.zeros(len(masks)), ~curve.removes_nothing[masks]
        screen = self._screen if np.isfinite(ceilings).any() else None
        for evaluator in filter(None, (screen, curve.evaluator)):
            losses[alive] = evaluator.losses(curve.variants(masks[alive]), ceilings[alive])[0]
            alive &= losses <= ceilings
        self.log_likelihoods[masks[alive]] = curve.fit.log_likelihood(losses[alive])

    def by_promise(self) -> np.ndarray:
        """The masks in order of their pruned EAIC, as estimated from a few rows. Any order gives the same answer."""
        curve, fit = self.curve, self.curve.fit
        sample = self._sample(np.random.default_rng(0).permutation(len(fit.rows)), len(fit.rows))
        masks = np.arange(len(curve.mask_k_eff))
        if sample is None:
            return masks
        estimates = np.full(len(masks), np.inf)
        for some in np.array_split(masks, math.ceil(len(masks) / 4)):
            if akaike(curve.mask_k_eff[some[0]], fit.log_likelihood(fit.loss)) > estimates.min():
                break  # The rest would have to fit better than the unpruned model.
            loss = sample.losses(curve.variants(some))[0] * len(fit.rows) / sample.data.rows
            estimates[some] = akaike(curve.mask_k_eff[some], fit.log_likelihood(loss))
        return np.argsort(estimates, kind="stable")


def find_threshold(
    model: Model,
    data: Data,
    r: Any = None,
    *,
    h: Any = None,
    pick: str = "safe",
    tolerance: float = 0.01,
    importance: Importance | None = None,
    sigma: str = "global",
    include: Patterns = None,
    exclude: Patterns = None,
    batch_size: int | None = None,
) -> Row:
    """The row that `sweep(...).safe` gives, or with `pick="lowest"` that `sweep(...).lowest` gives, but sooner.

    The other arguments are as for `sweep`.
    """
    one_of("pick", pick, ("safe", "lowest"))
    curve = Curve(model, data, Options(r, h, sigma, include, exclude, importance, tolerance, batch_size), True)
    search = _Search(curve)
    found, k_eff = search.log_likelihoods, curve.mask_k_eff
    with progress("Searching", None) as advance:
        if pick == "safe":
            # From the largest threshold down, since the curve isn't monotone.
            for masks in search.in_turns(np.arange(len(k_eff))):
                search.evaluate(masks, curve.safe_floor)
                advance(1)
                if found[masks].max() >= curve.safe_floor:
                    break
            point = curve.safe_point(found[curve.mask_of])
        else:
            for masks in search.in_turns(search.by_promise()):
                search.evaluate(masks, k_eff[masks] - (akaike(k_eff, found).min() + TIE) / 2)
                advance(1)
            point = curve.lowest_point(found[curve.mask_of])
    return curve.points.unpruned_row() if point is None else curve.points.row(point, float(found[curve.mask_of[point]]))
