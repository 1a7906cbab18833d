"""`glm_path`: lasso, ridge and elastic net over a range of strengths."""

import numbers
from typing import Any

import numpy as np

from eaic_jax.core.display import read_only
from eaic_jax.core.errors import EAICError, non_negative, one_of, whole_number
from eaic_jax.core.family import Family
from eaic_jax.core.progress import progress
from eaic_jax.core.score import CRITERIA, ZERO_RESIDUAL, Score
from eaic_jax.counting.counts import count_tensors
from eaic_jax.counting.grid import make_grid
from eaic_jax.glms.estimates import Penalized
from eaic_jax.glms.path_results import PATH_CRITERIA, GLMPath
from eaic_jax.glms.problems import make_problem
from eaic_jax.glms.responses import Extras
from eaic_jax.likelihood.evaluation import Evaluator
from eaic_jax.likelihood.families import make_family
from eaic_jax.scoring.scores import sizes
from eaic_jax.tensors.named import named_tensors

MOST_STRENGTHS = 10_000
_ROWS_PER_PARAMETER = 40
"""With fewer, AIC tends to choose the weakest penalty, and AICc is the default."""


def _checked(strengths: Any) -> int | np.ndarray:
    if isinstance(strengths, numbers.Integral):
        found: Any = whole_number("The number of strengths", strengths)
    else:
        found = np.array([non_negative("A strength", value) for value in np.ravel(strengths).tolist()])
    if not 0 < (count := found if isinstance(found, int) else len(found)) <= MOST_STRENGTHS:
        raise EAICError(f"There are {count:,} strengths. Give from 1 to {MOST_STRENGTHS:,}.")
    return found


def glm_path(
    formula: Any,
    table: Any,
    family: str | Family = "gaussian",
    *,
    l1_ratio: float = 1.0,
    strengths: Any = 100,
    standardize: bool = True,
    by: str | None = None,
    r: Any = None,
    link: str | None = None,
    power: float | None = None,
    weights: Any = None,
    exposure: Any = None,
    offset: Any = None,
    trials: Any = None,
    intercept: bool = True,
) -> GLMPath:
    """Fit an elastic net at each of several strengths, with the criteria for choosing one.

    Each fit minimizes `deviance / 2n + strength * (l1_ratio * sum(abs(b)) + (1 - l1_ratio) / 2 * sum(b ** 2))`.

    Args:
        l1_ratio: 1 for the lasso, 0 for ridge, and in between for the elastic net.
        strengths: A list of them, or how many to take, from the empty model down.
        by: What chooses the strength: "aic", "aicc", "bic", "eaic" or "loo". The default is AIC, or AICc with under
            40 rows for each parameter.
        r: EAIC's threshold, in units of sigma. The default is 0.1.

    The other arguments are as for `glm`.
    """
    if non_negative("l1_ratio", l1_ratio) > 1:
        raise EAICError(f"l1_ratio is a share, from 0 to 1, but is {l1_ratio}.")
    one_of("by", by or "aic", PATH_CRITERIA)
    grid, wanted, family = make_grid(r, None).single("glm_path"), _checked(strengths), make_family(family, link, power)
    problem = make_problem(formula, table, family, Extras(weights, exposure, offset, trials), intercept)
    penalized = Penalized(problem, float(l1_ratio), standardize)
    values = penalized.default_strengths(wanted) if isinstance(wanted, int) else wanted
    found = {}
    with progress("Fitting", len(values)) as advance:
        for point in np.argsort(-values, kind="stable"):
            found[point] = penalized.fit(float(values[point])), penalized.left_out_loss()
            advance(1)
    estimates, left_out = zip(*(found[point] for point in range(len(values))), strict=True)

    # One pass for what no strength changes. The solver has each fit's loss.
    fit, losses = Evaluator(estimates[0].model, problem.data).fit(), np.array([each.loss for each in estimates])
    dispersions, scores = None if family.coupled else fit.dispersion(losses), []
    for estimate, log_likelihood in zip(estimates, fit.log_likelihood(losses, dispersions).tolist(), strict=True):
        stated, more = sizes(estimate.model, 0, None), family.dispersions
        k_eff = int(count_tensors(named_tensors(estimate.model), grid).k_eff) + more
        flag = ZERO_RESIDUAL if fit.is_exact(estimate.loss) else stated.flag
        scores.append(Score(fit.n, stated.k + more, stated.df + more, k_eff, log_likelihood, flag=flag))
    columns = {
        name: np.array([getattr(s, name) for s in scores], float) for name in ("df", "log_likelihood", *CRITERIA)
    }
    columns["k_eff"] = np.array([score.k_eff for score in scores])
    columns["nonzero"] = np.array([np.count_nonzero(each.model.params["slopes"]) for each in estimates])
    columns["loo"] = -2 * fit.log_likelihood(np.array(left_out), dispersions)
    few_rows = fit.n < _ROWS_PER_PARAMETER * scores[0].k and np.isfinite(columns["aicc"]).any()
    return GLMPath(
        by=by or ("aicc" if few_rows else "aic"),
        l1_ratio=float(l1_ratio),
        n=fit.n,
        strengths=read_only(values),
        flags=tuple(score.flag for score in scores),
        _problem=problem,
        _estimates=list(estimates),
        _r=r,
        **{name: read_only(column) for name, column in columns.items()},
    )
