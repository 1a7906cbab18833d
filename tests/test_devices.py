"""The accelerator kernels and export, as far as a CPU can show them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import eaic_jax as eaic
from eaic_jax.counting import device_kernels, host_kernels, limits
from tests import oracles

LOOKUP = limits.make_lookup(limits.limit_bits(np.linspace(0, 1, 1000), np.dtype("f")))


def exported(kernel, platform, *arguments):
    module = jax.export.export(kernel, platforms=[platform])(*arguments)
    assert module.platforms == (platform,)
    return module.mlir_module()


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16, jnp.float8_e4m3fn])
def test_device_kernels_lower_without_loops_or_64_bit_floats(platform, dtype):
    arrays = [jax.ShapeDtypeStruct((70_000, 40_000), dtype)]  # More than 2^31 values.
    for text in (
        exported(device_kernels.sums, platform, arrays),
        exported(device_kernels.exceeding, platform, arrays, np.zeros(2, np.int32)),
        exported(device_kernels.histogram, platform, arrays, LOOKUP.table, LOOKUP.steps, 1024),
    ):
        assert "stablehlo.reduce" in text
        assert "f64" not in text
        assert "stablehlo.while" not in text


@pytest.mark.parametrize("platform", ["cuda", "tpu"])
def test_host_kernels_lower(platform):
    sheet, blocks = jax.ShapeDtypeStruct((4096, 256), np.float32), np.int32(1)
    cells = jax.ShapeDtypeStruct((2**20,), np.uint16)
    assert "scatter" in exported(host_kernels.bin_histogram, platform, sheet, cells, blocks, LOOKUP.table, 1, 2**16)
    assert "scatter" in exported(host_kernels.code_histogram, platform, sheet.update(dtype=np.uint16), blocks)
    assert "reduce" in exported(host_kernels.row_counts, platform, sheet, np.zeros((2, 4096), np.int32))
    with jax.enable_x64(True):
        assert "reduce" in exported(host_kernels.row_sums, platform, sheet, blocks)


@pytest.mark.parametrize("counter", ["device kernels"], indirect=True)
@pytest.mark.parametrize("points", [3, 100_000])
def test_device_kernels_across_windows(counter, monkeypatch, points):
    monkeypatch.setattr(device_kernels, "WINDOW", 40_000)
    rng = np.random.default_rng(0)
    tree = [jnp.asarray(rng.normal(0.5, 1, shape), jnp.float32) for shape in [(2, 50_001), (2, 50_001), (301, 307)]]
    counts = eaic.count(tree, np.linspace(0, 3, points))
    assert counts.sigma == pytest.approx(oracles.sigma(tree), rel=1e-11)
    np.testing.assert_array_equal(counts.tensor_k_eff, [oracles.k_eff(leaf, counts.h) for leaf in tree])


@pytest.mark.skipif(jax.default_backend() == "cpu", reason="needs an accelerator with 12 GB free")
@pytest.mark.parametrize("shape", [(2**31 + 2**20,), (2**11 + 1, 2**20)])
def test_one_tensor_past_two_to_the_31_on_an_accelerator(shape):
    values = np.random.default_rng(0).standard_normal(2**20).astype(jnp.bfloat16)
    tensor = jax.jit(lambda row: jnp.broadcast_to(row, (2**11 + 1, 2**20)).reshape(shape))(values)
    stats = tensor.block_until_ready().device.memory_stats
    before = stats()["peak_bytes_in_use"]
    for h in ([0, 1], np.linspace(0, 3, 256)):
        counts = eaic.count(tensor, h=h)
        np.testing.assert_array_equal(counts.k_eff, (2**11 + 1) * oracles.k_eff(values, h))
    assert counts.sigma == pytest.approx(values.astype(float).std() * (1 - 1 / counts.k) ** -0.5, rel=1e-12)
    assert stats()["peak_bytes_in_use"] - before < 2**28
