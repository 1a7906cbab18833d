"""Formulas, through formulaic. They are the caller's own code, and never come from a file."""

import ast
import dataclasses
import math
import re
import unicodedata
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import formulaic
import numpy as np
import pandas as pd
from formulaic.transforms import TRANSFORMS

from eaic_jax.core.errors import EAICError
from eaic_jax.glms import matrices
from eaic_jax.tables.cells import refuse_cells

Columns = Mapping[str, pd.Series]
_FUNCTIONS = {
    "sqrt": np.sqrt,
    "log1p": np.log1p,
    "abs": np.abs,
    "sin": np.sin,
    "cos": np.cos,
    "factor": TRANSFORMS["C"],
}
_QUOTED = re.compile(r"""(`[^`]*`|'[^']*'|"[^"]*")""")
_FACTOR = re.compile(r"(C|factor)\(")
_SPARSE_FROM = 2**20


@contextmanager
def _running(what: str) -> Iterator[None]:
    try:
        with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
            yield
    except (EAICError, MemoryError):
        raise
    except Exception as error:
        cause = re.sub(r"\x1b\[[\d;]*m", "", str(error)).partition("\n")[0]
        cause = (
            f"{cause}. Write Q('class') for a column named by a keyword." if isinstance(error, SyntaxError) else cause
        )
        cause = "it gives text. Wrap that term in C()." if "ufunc 'isnan'" in cause else cause
        raise EAICError(f"{what}: {cause}") from error


def _spelled(text: str, names: Sequence[str]) -> str:
    """With backticks around names that have spaces or dots, and with R's `^` as a power."""
    for name in sorted(
        (n for n in names if re.fullmatch(r"[^\W\d]\w*([ .]\w+)+", n)),
        key=len,
        reverse=True,
    ):
        parts = _QUOTED.split(text)
        parts[::2] = [re.sub(rf"(?i)(?<![\w.]){re.escape(name)}(?![\w.(])", r"`\g<0>`", part) for part in parts[::2]]
        text = "".join(parts)
    return "".join(part if i % 2 else part.replace("^", "**") for i, part in enumerate(_QUOTED.split(text)))


def _variables(factor: Any, names: Sequence[str]) -> list[str]:
    """The columns that a factor reads. formulaic's own list misses those inside a spline."""
    if factor.eval_method.value != "python":
        return [factor.expr] * (factor.eval_method.value == "lookup")
    quoted = [double or back for _, double, back in re.findall(r"""Q\((['"])(.*?)\1\)|`([^`]*)`""", factor.expr)]
    nodes = list(ast.walk(ast.parse(re.sub(r"`[^`]*`", "None", factor.expr).strip())))
    called = [node.func for node in nodes if isinstance(node, ast.Call)]
    if any(isinstance(node, ast.Name) and node.id == "offset" for node in called):
        raise EAICError("An offset is an argument, not a term: give exposure= or offset=, with a column's name.")
    if any(
        isinstance(getattr(node, "op", None), ast.Invert) and isinstance(getattr(node, "operand", None), ast.Name)
        for node in nodes
    ):
        raise EAICError("A column of True and False is read as 1 and 0. For its opposite, write 1 - column.")
    read = [node.id for node in nodes if isinstance(node, ast.Name) and node not in called]
    return [*quoted, *(name for name in read if name in names or name not in {*TRANSFORMS, "int", "float", "str"})]


@dataclasses.dataclass(frozen=True)
class Formula:
    text: str
    response: Any
    terms: Any
    variables: dict[str, list[str]]
    """For each factor's expression, on either side."""

    @property
    def intercept(self) -> bool:
        return any(term.degree == 0 for term in self.terms)

    @property
    def response_name(self) -> str:
        return self.response.expr

    @property
    def features(self) -> list[str]:
        return list(dict.fromkeys(n for term in self.terms for f in term.factors for n in self.variables[f.expr]))

    @property
    def declared_factors(self) -> set[str]:
        """Columns that are only ever read as C(column)."""
        simple = {
            e for e, names in self.variables.items() if len(names) == 1 and re.match(r"(C|factor)\(`?[^(]*?`?[,)]", e)
        }
        as_numbers = {name for e, names in self.variables.items() if e not in simple for name in names}
        return {self.variables[expression][0] for expression in simple} - as_numbers


def parse(text: Any, names: Sequence[str], for_dot: Sequence[str]) -> Formula:
    if not isinstance(text, str):
        raise EAICError(f"A formula is text, such as 'y ~ a + b', but this is a {type(text).__name__}.")
    with _running(f"{text!r} is not a formula"):
        context = {"__formulaic_variables_available__": for_dot}
        parsed: Any = formulaic.Formula.from_spec(_spelled(unicodedata.normalize("NFC", text), names), context=context)
        left, right = getattr(parsed, "lhs", None), getattr(parsed, "rhs", None)
        if not isinstance(right, formulaic.SimpleFormula) or left is None or len(left) != 1 or left[0].degree != 1:
            raise EAICError(f"{text!r} needs one response, a ~ and then the terms, as in 'y ~ a + b'.")
        if left[0] in list(right):
            raise EAICError(f"{text!r} has its response on both sides.")
        factors = [factor for term in (*left, *right) for factor in term.factors]
        return Formula(text, left[0].factors[0], right, {factor.expr: _variables(factor, names) for factor in factors})


def _frame(columns: Columns, names: Sequence[str], index: pd.Index) -> pd.DataFrame:
    return pd.DataFrame({name: columns[name].array for name in names}, pd.RangeIndex(len(index)), copy=False)


def evaluate(factor: Any, columns: Columns, names: Sequence[str], index: pd.Index) -> pd.Series:
    """One factor's values, before any coding of its levels."""
    if factor.eval_method.value == "lookup":
        return columns[factor.expr]
    found = []

    def keep(values: Any, *_: Any, **__: Any) -> np.ndarray:
        found.append(values)
        return np.zeros(len(index))

    inner = re.sub(r"^(C|factor)\(", "(", factor.expr) if _FACTOR.match(factor.expr) else f"({factor.expr})"
    with _running(f"{factor.expr!r} can't be evaluated"):
        formulaic.model_matrix(f"0 + _keep{inner}", _frame(columns, names, index), context=_FUNCTIONS | {"_keep": keep})
        values = getattr(found[0], "__wrapped__", found[0])
        return pd.Series(values.array if isinstance(values, pd.Series) else np.asarray(values), index, name=factor.expr)


def _levels(formula: Formula, factor: Any, columns: Columns, index: pd.Index) -> int:
    """1 for numbers."""
    if factor.eval_method.value == "lookup" or _FACTOR.match(factor.expr):
        values = evaluate(factor, columns, formula.variables[factor.expr], index)
        if isinstance(values.dtype, pd.CategoricalDtype):
            return len(values.cat.categories)
        return values.nunique() if factor.eval_method.value != "lookup" else 1
    return 1


def _output(formula: Formula, columns: Columns, index: pd.Index, classes: int) -> str:
    """Whether the design is better kept dense or sparse. Refuses one that is too large, before it is built."""
    factors = {factor.expr: factor for term in formula.terms for factor in term.factors}
    levels = {expression: _levels(formula, factor, columns, index) for expression, factor in factors.items()}
    widths = {term: math.prod(levels[factor.expr] for factor in term.factors) for term in formula.terms}
    width, widest = sum(widths.values()), max(levels, key=levels.__getitem__, default="")
    is_sparse = width >= 2.5 * len(widths) and len(index) * width >= _SPARSE_FROM
    cause = "Use fewer terms."
    if levels.get(widest, 1) > 1:
        first = evaluate(factors[widest], columns, formula.variables[widest], index)
        cause = (
            f"{widest!r} has {levels[widest]:,} levels in {len(index):,} rows, from {str(first.iloc[0])!r} in row "
            f"{index[0]}. Leave it out, or merge its levels."
        )
    matrices.check_size(len(index), 4 * len(widths) if is_sparse else width, width * classes, cause)
    return "sparse" if is_sparse else "pandas"


@dataclasses.dataclass(frozen=True)
class Encoder:
    """Turns columns into a design without its intercept, with the levels and knots of the rows that were fitted."""

    formula: Formula
    names: list[str]
    spec: Any
    """None if every term is a column of numbers, which needs no work."""
    probe: tuple[Columns, Any] | None = None
    """One fitted row and its design, if a term is computed."""

    def _check_probe(self) -> None:
        """A term such as `x - x.mean()` would take its mean from the new rows."""
        columns, expected = self.probe or ({}, 0)
        for index in [column.index for column in columns.values()][:1]:
            try:
                alone = matrices.first_row(_materialized(self.formula, self.spec, columns, index)[1], len(self.names))
            except EAICError:
                alone = np.nan
            if not np.allclose(alone, expected, 1e-7, 1e-12):
                raise EAICError(
                    f"A term of {self.formula.text!r} depends on the other rows, so it would mean something else for "
                    "new ones. Use center(x) or scale(x), which remember their values, or make it a column."
                )

    def design(self, columns: Columns, index: pd.Index) -> Any:
        if self.spec is None:
            return matrices.dense([columns[name].to_numpy() for name in self.names], len(index))
        self._check_probe()
        self.refuse_other_levels(columns, index, "a level that the fit has not seen.")
        return _materialized(self.formula, self.spec, columns, index)[1]

    def refuse_other_levels(self, columns: Columns, index: pd.Index, problem: str, containing: str = "") -> None:
        """formulaic would code them as the reference level."""
        for factor, (_, state) in self.spec.encoder_state.items():
            if "categories" in state and containing in factor:
                term = next(f for term in self.formula.terms for f in term.factors if f.expr == factor)
                values = evaluate(term, columns, self.formula.variables[factor], index)
                refuse_cells(~values.isin(state["categories"]), values, problem)


def _materialized(formula: Formula, spec: Any, columns: Columns, index: pd.Index) -> tuple[Encoder, Any]:
    dropped: set[int] = set()
    with _running(f"{formula.text!r} can't be evaluated"):
        built = spec.get_model_matrix(_frame(columns, formula.features, index), context=_FUNCTIONS, drop_rows=dropped)
    kept = [i for term, places in built.model_spec.term_indices.items() if term.degree for i in places]
    names = [built.model_spec.column_names[i] for i in kept]
    if dropped:
        _refuse_row(formula, columns, index, min(dropped))
    if spec.output == "sparse":
        x = matrices.sparse(built.__wrapped__[:, kept])
    else:
        with _running(f"{formula.text!r} gives values that are not numbers"):
            x = matrices.dense([built.iloc[:, i].to_numpy() for i in kept], len(index))
    if not (finite := np.isfinite(matrices.row_sums(x))).all():
        _refuse_row(formula, columns, index, int(finite.argmin()))
    return Encoder(formula, names, built.model_spec), x


def _refuse_row(formula: Formula, columns: Columns, index: pd.Index, row: int) -> None:
    """A term that is undefined, such as the log of 0, is a mistake in the formula rather than a missing value."""
    culprits = []
    for factor in (f for term in formula.terms for f in term.factors if f.eval_method.value == "python"):
        try:
            value = evaluate(factor, columns, formula.variables[factor.expr], index).iloc[row]
        except EAICError:  # It has several columns.
            value = np.nan
        culprits += [factor.expr] * bool(pd.isna(value) or value in (np.inf, -np.inf))
    read = formula.variables[culprits[0]] if culprits else formula.features
    where = ", ".join(f"{name} = {columns[name].iloc[row]}" for name in read)
    raise EAICError(f"{(culprits or [formula.text])[0]!r} has no finite value in row {index[row]}, where {where}.")


def encode(formula: Formula, columns: Columns, index: pd.Index, classes: int) -> tuple[Encoder, Any]:
    """The design for the rows to be fitted."""
    output, terms = _output(formula, columns, index, classes), [term for term in formula.terms if term.degree]
    if all(len(t.factors) == 1 and t.factors[0].expr in columns for t in terms):
        names = [term.factors[0].expr for term in terms]
        if all(columns[name].dtype != "category" for name in names):
            encoder = Encoder(formula, names, None)
            return encoder, encoder.design(columns, index)
    encoder, x = _materialized(formula, formulaic.ModelSpec(formula=formula.terms, output=output), columns, index)
    encoder.refuse_other_levels(columns, index, "which is not among its levels=.", "levels")
    if any(factor.eval_method.value == "python" for term in terms for factor in term.factors):
        first = {name: columns[name].iloc[:1] for name in formula.features}
        encoder = dataclasses.replace(encoder, probe=(first, matrices.first_row(x, len(encoder.names))))
    return encoder, x
