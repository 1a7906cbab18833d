import statistics
import tracemalloc

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import eaic_jax as eaic
from eaic_jax.core.threads import cores
from tests import oracles

DTYPES = [np.float64, np.float32, jnp.bfloat16, np.float16, jnp.float8_e4m3fn, jnp.float8_e5m2, jnp.float8_e4m3fnuz]


def on_device(tree):
    with jax.enable_x64(True):
        return jax.device_put(tree)


def any_finite_bits(rng, dtype, size):
    """Values from the type's whole range, a quarter of them subnormal or zero."""
    width = np.dtype(dtype).itemsize
    bits = rng.integers(0, 256, size * width, np.uint8).view(f"u{width}")
    bits[::4] &= bits.dtype.type(2 ** ml_dtypes.finfo(dtype).nmant - 1)
    with np.errstate(invalid="ignore"):
        return np.where(np.isfinite(bits.view(dtype).astype(np.float64)), bits, 0).astype(bits.dtype).view(dtype)


@settings(max_examples=25)
@given(
    seed=st.integers(0, 2**32),
    dtypes=st.lists(st.sampled_from(DTYPES), min_size=1, max_size=3),
    points=st.sampled_from([1, 7, 200]),
)
def test_any_bits_against_thresholds_at_and_beside_the_values(counter, seed, dtypes, points):
    rng = np.random.default_rng(seed)
    tree = [any_finite_bits(rng, dtype, 300) for dtype in dtypes]
    picked = np.abs(rng.choice(oracles.pooled(tree), points))
    h = np.nextafter(picked, picked * rng.choice([0, 1, 1], points) + rng.choice([0, 0, 1], points))
    counts = eaic.count(on_device(tree), h=h)
    np.testing.assert_array_equal(counts.k_eff, oracles.k_eff(tree, h))
    np.testing.assert_array_equal(counts.tensor_k_eff, [oracles.k_eff(leaf, h) for leaf in tree])
    assert counts.sigma == pytest.approx(statistics.stdev(oracles.pooled(tree).tolist()), rel=1e-11, abs=0)


@settings(max_examples=20)
@given(
    seed=st.integers(0, 2**32),
    dtype=st.sampled_from(DTYPES[:4]),
    mean=st.sampled_from([0, 0.1, 7, 3e3]),
    per_tensor=st.booleans(),
    points=st.sampled_from([2, 40]),
)
def test_relative_thresholds_match_float64(counter, seed, dtype, mean, per_tensor, points):
    rng = np.random.default_rng(seed)
    tree = {"a": rng.normal(mean, 1, (30, 41)), "b": rng.normal(mean, 3, 300), "c": np.zeros(300), "d": np.ones(())}
    tree = {name: leaf.astype(dtype) for name, leaf in tree.items()}
    r = rng.exponential(1, points)
    counts = eaic.count(on_device(tree), r, sigma="tensor" if per_tensor else "global")
    sigmas = [oracles.sigma(leaf if per_tensor else tree) for leaf in tree.values()]
    expected = [oracles.k_eff(leaf, r * sigma) for leaf, sigma in zip(tree.values(), sigmas, strict=True)]
    np.testing.assert_array_equal(counts.tensor_k_eff, expected)
    np.testing.assert_array_equal(counts.k_eff, np.sum(expected, axis=0))
    np.testing.assert_allclose(counts.tensor_h, np.outer(sigmas, r), rtol=1e-11)
    assert counts.k == 30 * 41 + 601


@pytest.mark.parametrize("dtype", [np.float32, jnp.bfloat16, np.float64, jnp.float8_e5m2])
@pytest.mark.parametrize("points", [1, 256, 100_000])
def test_tensors_of_several_sheets(dtype, points):
    rng = np.random.default_rng(0)
    values = rng.standard_normal(2**22 + 12_345, np.float32).astype(dtype)
    sparse = np.where(rng.random(2**21 + 9) < 0.95, 0, values[: 2**21 + 9]).astype(dtype)
    tree = {"unaligned": values[3:], "sparse": on_device(sparse), "small": values[:77]}
    r = rng.permutation(np.linspace(0, 4, points + 1)[:points])
    counts = eaic.count(tree, r)
    assert counts.sigma == pytest.approx(oracles.sigma(tree), rel=1e-12)
    np.testing.assert_array_equal(counts.k_eff, oracles.k_eff(tree, r * oracles.sigma(tree)))


def test_any_memory_layout():
    base = np.random.default_rng(0).standard_normal((1500, 1500), np.float32)
    swapped = base.astype(">f4")
    tree = [base.T, base[::2, ::-3], swapped, (base * 1e4).astype(">f2"), np.broadcast_to(base[0], (900, 1500))]
    tree += [np.frombuffer(b"\0" + base.tobytes(), np.float32, offset=1), np.zeros((0, 3)), 0.25, np.float32(2)]
    h = np.geomspace(0.01, 3e4, 50)
    np.testing.assert_array_equal(eaic.count(tree, h=h).tensor_k_eff, [oracles.k_eff(leaf, h) for leaf in tree])


def test_the_grid_keeps_its_shape_order_and_repeats(counter):
    counts = eaic.count({"w": jnp.array([0.0, -0.0, 0.5, -0.5, 1.0, 2.0])}, h=[[1.0, 0], [0.5, 1.0], [-0.0, np.inf]])
    assert counts.k_eff.tolist() == [[1, 4], [2, 1], [4, 0]]
    assert counts.h.shape == (3, 2)
    assert eaic.count(jnp.ones(3)).k_eff.shape == ()


def test_a_threshold_is_not_rounded_to_the_tensors_type(counter):
    values = jnp.full(100, 0.1, jnp.bfloat16)  # 0.10009765625
    assert eaic.count(values, h=[0.1, 0.10009765625]).k_eff.tolist() == [100, 0]
    assert eaic.count(np.array([1 + 1e-12]), h=1.0).k_eff == 1


def test_sigma_at_its_limits(counter):
    assert eaic.count(jnp.array([3.0])).sigma == 0
    constant = eaic.count([jnp.full(1000, 0.1), jnp.full(77, 0.1)])
    assert (constant.sigma, constant.k_eff) == (0, 1077)
    exact = eaic.count([jnp.array([-1.0]), jnp.array([0.0, 1.0])], r=1)
    assert (exact.sigma, exact.k_eff) == (1, 0)


@pytest.mark.parametrize("scale", [1e-43, 1e-25, 1e25])
def test_sigma_where_float32_squares_leave_the_range(counter, scale):
    values = (np.random.default_rng(0).normal(size=500) * scale).astype(np.float32)
    assert eaic.count(on_device(values)).sigma == pytest.approx(oracles.sigma(values), rel=1e-12, abs=0)


def test_more_than_two_to_the_31_parameters():
    one_tensor = np.zeros(2**31 + 1000, jnp.float8_e4m3fn)
    one_tensor[-600:], one_tensor[5] = 2, 1
    counts = eaic.count(one_tensor, h=[0, 1])
    assert (counts.k, counts.k_eff.tolist()) == (2**31 + 1000, [601, 600])
    repeated = [jnp.tile(jnp.array([1.0, -2.0]), 2**22)] * 257
    assert eaic.count(repeated, h=[0.5, 1.5]).k_eff.tolist() == [257 * 2**23, 257 * 2**22]


def test_many_small_tensors_need_few_compilations(compilations):
    rng = np.random.default_rng(0)
    tree = jax.device_put([rng.standard_normal((1 + i // 40, 2 + i % 40), np.float32) for i in range(2000)])
    r = np.geomspace(0.01, 3, 256)
    counts = eaic.count(tree, r)
    assert len(compilations) <= 3
    np.testing.assert_array_equal(counts.tensor_k_eff, [oracles.k_eff(leaf, counts.h) for leaf in tree])
    compilations.clear()
    eaic.count(tree[:1500], r * 1.7)
    assert not compilations


def test_no_flattened_copy_is_made():
    tree = [np.random.default_rng(0).standard_normal((4000, 4000), np.float32).T[::-1]] * 8  # 512 MB.
    eaic.count(tree[0], np.linspace(0, 1, 50))
    tracemalloc.start()
    eaic.count(tree, np.linspace(0, 1, 50))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**24 + 2**23 * (cores() + 2)


def test_the_frame_has_a_row_per_tensor_and_threshold():
    frame = eaic.count({"a": np.array([1.0, 3.0]), "b": {"c": np.array([0.5])}}, h=[2, 0]).to_frame()
    assert frame.index.tolist() == ["a", "a", "b.c", "b.c"]
    assert frame[["k", "h", "k_eff"]].to_numpy().tolist() == [[2, 2, 1], [2, 0, 2], [1, 2, 0], [1, 0, 1]]


def test_gaussian_share():
    assert eaic.count(np.arange(5.0), r=[0.1, 1.96]).gaussian_share == pytest.approx([0.0797, 0.95], abs=1e-4)


@pytest.mark.parametrize("dtype", DTYPES[:4])
@pytest.mark.parametrize("bad", [np.nan, -np.inf])
def test_non_finite_parameters_are_named(counter, dtype, bad):
    tree = {"fine": np.ones(300, dtype), "layer": {"kernel": np.ones(300, dtype)}}
    tree["layer"]["kernel"][17] = bad
    with pytest.raises(eaic.EAICError, match=r"NaN or infinite parameters in 'layer.kernel'\."):
        eaic.count(on_device(tree))


@pytest.mark.parametrize("code", [0x7FF0, 0x7FFF, 0xFFFF])
def test_every_nan_is_found_in_16_bits(counter, code):
    with pytest.raises(eaic.EAICError, match="NaN"):
        eaic.count(on_device(np.array([0] * 299 + [code], np.uint16).view(jnp.bfloat16)))


@pytest.mark.parametrize(
    ("tree", "options", "message"),
    [
        ({}, {}, "empty"),
        ({"w": np.zeros(0)}, {}, "empty"),
        ({"steps": np.arange(3)}, {}, "no floating-point"),
        ({"w": np.ones(2), "z": np.ones(2, complex)}, {}, "'z' holds complex"),
        (np.ones(2), {"r": 0.1, "h": 0.1}, "Both r and h"),
        (np.ones(2), {"r": [0.1, -1]}, "negative"),
        (np.ones(2), {"h": np.nan}, "h holds nan"),
        (np.ones(2), {"r": []}, "0 thresholds"),
        (np.ones(2), {"r": "0.1"}, "must be a number"),
        (np.ones(2), {"sigma": "layer"}, "'global', 'tensor'"),
        (np.ones(2), {"sigma": "tensor", "h": 1}, "no effect on h"),
    ],
)
def test_bad_input(tree, options, message):
    with pytest.raises(eaic.EAICError, match=message):
        eaic.count(tree, **options)


def test_traced_and_deleted_arrays_are_refused():
    with pytest.raises(eaic.EAICError, match=r"eaic\.ops"):
        jax.jit(eaic.count)(jnp.ones(3))
    gone = jnp.ones(3)
    gone.delete()
    with pytest.raises(eaic.EAICError, match="donated"):
        eaic.count(gone)
