import csv
import json

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import eaic_jax as eaic
from tests import files, oracles
from tests.files import GRID, WRITERS, flat, weights


def expected(first, second, h):
    a, b = (np.abs(oracles.pooled(tree)) > np.reshape(h, (-1, 1)) for tree in (first, second))
    either = (a | b).sum(axis=1)
    return {
        "k_eff_first": a.sum(axis=1).tolist(),
        "k_eff_second": b.sum(axis=1).tolist(),
        "change": (b.sum(axis=1) - a.sum(axis=1)).tolist(),
        "died": (a & ~b).sum(axis=1).tolist(),
        "revived": (b & ~a).sum(axis=1).tolist(),
        "overlap": np.where(either, (a & b).sum(axis=1) / np.maximum(either, 1), 1).tolist(),
    }


def assert_diff(result, first, second, h):
    assert {name: getattr(result, name).tolist() for name in expected(first, second, h)} == expected(first, second, h)


@pytest.mark.parametrize("writer", WRITERS)
def test_across_formats(writer, tmp_path):
    first, second = weights(dtype="bfloat16"), weights(1)
    result = eaic.diff(files.as_orbax({"params": first}, tmp_path / "a"), WRITERS[writer](second, tmp_path / "b"), GRID)
    h, table = GRID * oracles.sigma(first), result.to_frame()
    assert_diff(result, first, second, h)
    for name, array in flat(first).items():
        wanted = expected(array, flat(second)[name], h)
        assert table.loc[name, list(wanted)].to_dict("list") == wanted


TYPES = st.sampled_from(["float64", "float32", "float16", "bfloat16", "float8_e4m3fn"])


@settings(max_examples=40)
@given(TYPES, TYPES, st.integers(0, 99))
def test_any_two_types_at_thresholds_that_equal_weights(a, b, seed):
    values = np.random.default_rng(seed).normal(size=(7, 9)) ** 3
    first, second = {"w": jax.device_put(values.astype(a)) if seed % 2 else values.astype(a)}, {"w": -values.astype(b)}
    h = np.abs(oracles.pooled([first, second]))
    assert_diff(eaic.diff(first, second, h=h), first, second, h)


def test_large_tensors_by_each_way_of_counting(counter, tmp_path):
    rng = np.random.default_rng(0)
    first, second = (
        {"a": rng.normal(size=(1500, 1500)).astype("bfloat16"), "b": rng.normal(size=(1100, 1000)).astype("f")}
        for _ in range(2)
    )
    paths = files.as_safetensors(first, tmp_path / "a"), files.as_orbax(second, tmp_path / "b")
    assert_diff(eaic.diff(*paths, h=[0.1, 1]), first, second, [0.1, 1])


def test_unchanged_weights_do_not_die_when_sigma_grows():
    second = weights() | {"temperature": np.float32(1e4)}
    result = eaic.diff(weights() | {"temperature": np.float32(1)}, second)
    assert (result.died, result.revived, result.overlap) == (0, 0, 1)
    assert eaic.count(second).k_eff == 1


def test_missing_and_reshaped_tensors_are_listed(tmp_path, command):
    shared = {name: layer for name, layer in weights().items() if name.startswith("layer")}
    first = shared | {"old": np.full(3, 9.0), "embed": np.ones((4, 6))}
    second = jax.tree.map(lambda a: a / 2, shared) | {"new": np.ones(3), "embed": np.ones((6, 4))}
    paths = files.as_npz(first, tmp_path / "a.npz"), files.as_shards(second, tmp_path / "b")
    result = eaic.diff(*paths, GRID)
    assert (result.only_first, result.only_second, result.reshaped) == (("old",), ("new",), {"embed": ((4, 6), (6, 4))})
    assert_diff(result, shared, {name: second[name] for name in shared}, GRID * oracles.sigma(first))
    assert eaic.diff(*paths, exclude=["old", "new"]).only_first == ()
    found = json.loads(command("diff", *paths, "--format", "json")[1])
    assert (found["died"], found["reshaped"]) == ([result.died[0]], {"embed": [[4, 6], [6, 4]]})
    rows = csv.DictReader(command("diff", *paths, "--format", "csv")[1].splitlines())
    assert sum(int(row["change"]) for row in rows) == result.change[0] < 0
    assert all(word in command("diff", *paths)[1] for word in ("old", "new", "Reshaped", f"{result.died[0]:,} weights"))
    assert "reshaped from (4, 6) to (6, 4)" in command("diff", *paths, "--by", "unmatched")[1]
    assert eaic.plot(result).axes[1].images[0].get_array().shape[0] == 3


@pytest.mark.parametrize("wrapped", ["module", "_orig_mod", "bert"])
def test_a_wrapper_does_not_hide_the_match(wrapped, tmp_path):
    path = files.as_safetensors({wrapped: weights(), "head": np.ones(2)}, tmp_path / "a")
    for result in (eaic.diff(path, weights()), eaic.diff(weights(), path)):
        assert (result.k, result.overlap) == (oracles.pooled(weights()).size, 1)
        assert result.only_first + result.only_second == ("head",)


def test_refusals():
    with pytest.raises(eaic.EAICError, match=r"share no parameter.*'encoder.w'.*'decoder.w'"):
        eaic.diff({"encoder": {"w": np.ones(2)}}, {"decoder": {"w": np.ones(2)}})
    with pytest.raises(eaic.EAICError, match="NaN or infinite parameters in 'temperature'"):
        eaic.diff(weights(), weights() | {"temperature": np.float32("nan")})
    with pytest.raises(eaic.EAICError, match="matches no parameter"):
        eaic.diff(weights(), weights(), exclude="embd")
    with pytest.raises(eaic.EAICError, match="equally well"):
        eaic.diff({"teacher": weights(), "student": weights(1)}, weights(1))
    assert eaic.diff({"teacher": weights(), "student": weights(1)}, weights(1), exclude="teacher").overlap == 1
