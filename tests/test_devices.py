"""The accelerator kernels, sharding and export, as far as a CPU can show them."""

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


SHARDED = """
import jax, numpy as np, eaic_jax as eaic
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P
from eaic_jax.counting import device, pieces
from tests import nets, oracles

mesh = Mesh(np.array(jax.devices()).reshape(2, 2), ("a", "b"))
values = np.random.default_rng(0).standard_normal((4, 400, 300), np.float32)
specs = [P(), P("a"), P(None, "b"), P("a", "b")]
tree = [jax.device_put(each, NamedSharding(mesh, spec)) for each, spec in zip(values, specs)]

layers, x, y = nets.teacher()
spread = [(jax.device_put(w, NamedSharding(mesh, P(None, "a"))), b) for w, b in layers]
whole, parts = (eaic.from_function(nets.mlp, p, "categorical") for p in (layers, spread))
a, b = (eaic.sweep(model, eaic.Data(x, y), [0.1, 1]) for model in (whole, parts))
np.testing.assert_allclose(a.pruned_eaic, b.pruned_eaic, rtol=1e-6)
assert eaic.prune(parts, b[1]).params[0][0].sharding.is_equivalent_to(spread[0][0].sharding, 2)
a, b = (eaic.train(model, eaic.Data(x, y), epochs=2, seeds=[0, 1]).history for model in (whole, parts))
np.testing.assert_allclose(a.loss, b.loss, rtol=1e-4)

for accelerator in (False, True):
    pieces.is_accelerator, device.WORTH_A_PROGRAM = lambda device: accelerator, 0
    counts = eaic.count(tree, np.linspace(0, 2, 30))
    assert counts.k == values.size
    np.testing.assert_allclose(counts.sigma, oracles.sigma(values), rtol=1e-11)
    np.testing.assert_array_equal(counts.tensor_k_eff, [oracles.k_eff(each, counts.h) for each in values])
print(len(jax.devices()))
"""


def test_sharded_arrays_count_once_and_score_and_train():
    assert oracles.run_python(SHARDED, JAX_NUM_CPU_DEVICES="4", JAX_PLATFORMS="cpu") == "4"
