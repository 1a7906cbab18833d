"""`glm`: fit one formula, several on the same rows, or arrays."""

from collections.abc import Mapping, Sequence
from typing import Any, overload

from eaic_jax.core.errors import EAICError, concerning
from eaic_jax.core.family import Family
from eaic_jax.fitting.penalties import L1, L2, ElasticNet
from eaic_jax.glms.estimates import Penalized, maximum_likelihood
from eaic_jax.glms.fit_results import GLM, GLMs, make_fit
from eaic_jax.glms.problems import Problem, from_formulas, make_problem
from eaic_jax.glms.responses import Extras
from eaic_jax.likelihood.families import make_family


def _fit(problem: Problem, penalty: Any, standardize: bool) -> GLM:
    if penalty is None:
        estimate, errors = maximum_likelihood(problem)
        return make_fit(problem, estimate, None, errors)
    l1_ratio = penalty.l1_ratio if isinstance(penalty, ElasticNet) else float(isinstance(penalty, L1))
    return make_fit(problem, Penalized(problem, l1_ratio, standardize).fit(penalty.strength), penalty.strength)


@overload
def glm(formula: list[str] | Mapping[str, str], table: Any, family: Any = ..., **options: Any) -> GLMs: ...  # pyright: ignore
@overload
def glm(formula: Any, table: Any, family: Any = ..., **options: Any) -> GLM: ...
def glm(  # pyright: ignore[reportInconsistentOverload]
    formula: Any,
    table: Any,
    family: str | Family = "gaussian",
    *,
    link: str | None = None,
    power: float | None = None,
    weights: Any = None,
    exposure: Any = None,
    offset: Any = None,
    trials: Any = None,
    penalty: L1 | L2 | ElasticNet | None = None,
    standardize: bool = True,
    intercept: bool = True,
) -> GLM | GLMs:
    """Fit a generalized linear model, in float64. Rows with a missing value in a column that it reads are dropped.

    Args:
        formula: Such as "claims ~ age + region". A list of formulas, or a mapping from names to them, gives a
            mapping of fits on the same rows. Or a matrix x, dense or sparse.
        table: A DataFrame, a mapping of columns, or the path of a table file. With a matrix, the response y.
        family: "gaussian", "binomial", "poisson", "negative_binomial", "gamma", "inverse_gaussian", "tweedie",
            "multinomial", or a `Family`.
        link: By default "identity" for the Gaussian, "logit" for classes, and otherwise "log".
        power: Of a Tweedie's variance, between 1 and 2. The default is 1.5.
        weights: This, `exposure`, `offset` and `trials` are names of columns, or values.
        penalty: `L1`, `L2` or `ElasticNet`, on every coefficient but the intercept.
        standardize: Whether the penalty is on the coefficients of columns that are scaled to a variance of 1.
        intercept: Whether to add one to a matrix.
    """
    if penalty is not None and (not isinstance(penalty, L1 | L2 | ElasticNet) or penalty.include or penalty.exclude):
        raise EAICError(f"A GLM's penalty is L1, L2 or ElasticNet, with no include= or exclude=, but is {penalty!r}.")
    family, extras = make_family(family, link, power), Extras(weights, exposure, offset, trials)
    if isinstance(formula, Sequence) and not isinstance(formula, str) and all(isinstance(f, str) for f in formula):
        formula = {text: text for text in formula}
    if not isinstance(formula, Mapping):
        return _fit(make_problem(formula, table, family, extras, intercept), penalty, standardize)
    if not formula or not intercept:
        raise EAICError("Give at least one formula. For no intercept, write 'y ~ 0 + a'.")
    fits = {}
    for name, problem in from_formulas(formula, table, family, extras).items():
        with concerning(f"Model {name!r}"):
            fits[name] = _fit(problem, penalty, standardize)
    return GLMs(fits)
