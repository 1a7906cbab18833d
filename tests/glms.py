"""The reference fits, which R made and SciPy confirmed. The scripts are beside them."""

import json
from pathlib import Path

import pandas as pd

import eaic_jax as eaic

FOLDER = Path(__file__).parent / "reference/glm"
CASES = {case["name"]: case for case in json.loads((FOLDER / "cases.json").read_text())}
PATHS = {path["name"]: path for path in json.loads((FOLDER / "paths.json").read_text())["paths"]}


def table(name):
    return pd.read_csv(FOLDER / f"{name.removesuffix('.csv')}.csv")


def options(case):
    return {
        key: case[key] for key in ("family", "link", "power", "weights", "exposure", "offset", "trials") if key in case
    }


def fit_case(name, **changes):
    case = CASES[name]
    return eaic.glm(case["formula"], table(case["data"]), **options(case) | changes)
