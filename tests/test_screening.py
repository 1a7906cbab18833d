"""Which of a checkpoint's tensors are parameters. The frameworks' own lists are the oracles."""

import argparse
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
import safetensors.torch
import torch
from flax import linen, nnx
from flax.training.train_state import TrainState
from torch import nn
from torch.nn.utils import parametrizations, prune

import eaic_jax as eaic
from tests import files, nets
from tests.files import GRID, assert_counts, flat, weights


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype("f")


def of_torch(module):
    return [parameter.detach().numpy() for parameter in module.parameters()]


class State(TrainState):
    batch_stats: Any
    ema_params: Any
    loss_scale: Any


@pytest.mark.parametrize("writer", [files.as_orbax, files.as_msgpack])
@pytest.mark.parametrize("doubled", [False, True])
def test_a_train_state(writer, doubled, tmp_path):
    variables = nets.LinenRegularized().init(jax.random.key(0), jnp.ones((2, 6)), train=False)
    params = variables["params"]
    state = State.create(
        apply_fn=None,
        params={"params": params} if doubled else params,
        tx=optax.adam(0.1),
        batch_stats=variables["batch_stats"],
        ema_params=params,
        loss_scale=jnp.float32(2**15),
    )
    audit = eaic.audit(writer(state, tmp_path / "state"), GRID)
    assert_counts(audit, params)
    assert set(audit.names) == set(flat(params))
    assert len(audit.excluded) + len(audit.names) >= len(jax.tree.leaves(state)) - 1  # The step is no array.
    assert audit.excluded["batch_stats.norm.var"] == "running statistic"
    assert audit.excluded["ema_params.out.bias"] == "second copy of the weights"
    assert {reason for name, reason in audit.excluded.items() if name.startswith("opt_")} == {"optimizer state"}


@pytest.mark.parametrize("form", ["state", "pure", "with optimizer", "own key"])
def test_nnx(form, tmp_path):
    net = nets.Regularized(nnx.Rngs(0))
    optimizer = nnx.Optimizer(net, optax.adam(0.1), wrt=nnx.Param)
    trees = {
        "state": nnx.state(net),
        "pure": nnx.to_pure_dict(nnx.state(net)),
        "with optimizer": {"model": nnx.state(net), "optimizer": nnx.state(optimizer), "loss": 0.5},
        "own key": {"model": nnx.state(net), "adam": optax.adam(0.1).init(nnx.state(net, nnx.Param))},
    }
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "net", trees[form])
    audit = eaic.audit(tmp_path / "net", GRID)
    assert_counts(audit, nnx.state(net, nnx.Param))
    assert set(audit.names) == set(eaic.count(net).names)


class Block(linen.Module):
    bias: bool

    @linen.compact
    def __call__(self, x, _):
        x = linen.MultiHeadAttention(2, use_bias=self.bias)(x)
        return linen.Dense(4, use_bias=self.bias)(linen.LayerNorm()(x) if self.bias else x), None


class Scanned(linen.Module):
    bias: bool

    @linen.compact
    def __call__(self, x):
        scan = linen.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=12)
        return linen.Dense(3, name="head")(scan(self.bias, name="layers")(x, None)[0])


@pytest.mark.parametrize("bias", [True, False])
def test_scanned_layers_are_shown_one_by_one(bias, tmp_path):
    params = Scanned(bias).init(jax.random.key(0), jnp.ones((1, 5, 4)))["params"]
    path = files.as_orbax({"params": params}, tmp_path / "scanned")
    audit = eaic.audit(path, GRID)
    assert_counts(audit, params)
    table = audit.to_frame("layer").query("r == 1")
    assert list(table.index) == ["head", *(f"layers.{i}" for i in range(12))]
    layers = {str(i): jax.tree.map(lambda a, i=i: a[i], params["layers"]) for i in range(12)}
    assert table["k_eff"].tolist()[1:] == [files.oracles.k_eff(layer, audit.sigma) for layer in layers.values()]
    unrolled = eaic.diff(path, files.as_safetensors(params | {"layers": layers}, tmp_path / "unrolled"))
    assert (unrolled.k, unrolled.overlap, unrolled.only_first, unrolled.only_second) == (audit.k, 1, (), ())


def test_what_only_looks_stacked():
    tree = {
        "query": {"kernel": noise(4, 4, 4), "bias": noise(4, 4)},
        "convs": {"a": {"kernel": noise(3, 3, 2, 5)}, "b": {"kernel": noise(3, 3, 5, 5)}},
        "layers": [{"kernel": noise(3, 5, 5)}, {"kernel": noise(3, 5, 5)}],
        "square": {"kernel": noise(4, 4), "embedding": noise(4, 4)},
    }
    assert eaic.audit(tree).names == eaic.count(tree).names


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.lm_head, self.embed = nn.Linear(8, 50, bias=False), nn.Embedding(50, 8)
        self.lm_head.weight = self.embed.weight
        self.first = self.second = nn.Linear(8, 8)
        self.norms = nn.ModuleList([nn.BatchNorm1d(8), nn.BatchNorm1d(8), nn.LayerNorm(8)])
        self.params = nn.ParameterList([torch.randn(3)])


def test_pytorch_ties_and_buffers(tmp_path):
    net = Tied()
    torch.save(net.state_dict(), tmp_path / "net.pt")
    audit = eaic.audit(tmp_path / "net.pt", GRID)
    assert_counts(audit, of_torch(net))
    assert (audit.excluded["lm_head.weight"], audit.excluded["second.bias"]) == (
        "tied to embed.weight",
        "tied to first.bias",
    )
    assert set(audit.names) | set(audit.excluded) == set(net.state_dict())
    safetensors.torch.save_model(net, tmp_path / "net.safetensors")  # It keeps whichever name it likes.
    both = eaic.diff(tmp_path / "net.pt", tmp_path / "net.safetensors")
    assert (both.k, both.overlap, both.only_first, both.only_second) == (audit.k, 1, (), ())


@pytest.mark.parametrize("key", ["model", "state_dict", "model_state_dict"])
def test_a_pytorch_training_checkpoint(key, tmp_path):
    net = Tied()
    adam = torch.optim.Adam(net.parameters())
    sum(parameter.sum() for parameter in net.parameters()).backward()
    adam.step()
    extras = {"score": torch.tensor(9.0), "best": np.float64(1), "args": argparse.Namespace(lr=1), "epoch": 3}
    average = torch.optim.swa_utils.AveragedModel(net).state_dict()
    torch.save(
        {key: net.state_dict(), "adam": adam.state_dict(), "model_ema": average, **extras}, tmp_path / "last.ckpt"
    )
    audit = eaic.audit(tmp_path / "last.ckpt", GRID)
    assert_counts(audit, of_torch(net))
    assert "embed.weight" in audit.names


def test_views_of_one_storage_are_not_ties(tmp_path):
    whole = torch.from_numpy(noise(6, 4))
    torch.save({"a": whole[:3], "b": whole[3:], "c": whole[:3].T}, tmp_path / "views.pt")
    audit = eaic.audit(tmp_path / "views.pt", GRID)
    assert_counts(audit, whole.numpy())
    assert audit.excluded == {"c": "tied to a"}


def test_equal_bytes_tie_only_an_embedding_and_a_head(tmp_path):
    table, almost = noise(700, 4), noise(700, 4)
    almost[-1, -1] += 1
    kept = {"wte.weight": table, "aux_head.weight": almost, "a.weight": noise(4, 4), "b.weight": noise(4, 4)}
    kept |= {"fresh_embed.weight": np.zeros((3, 3), "f"), "fresh_head.weight": np.zeros((3, 3), "f")}
    kept |= {"cls.predictions.bias": noise(700)}
    copies = {"lm_head.weight": table, "decoder.embed_tokens.weight": table, "cls.predictions.decoder.bias": noise(700)}
    audit = eaic.audit(files.as_safetensors(kept | copies, tmp_path / "m"), GRID)
    assert_counts(audit, kept)
    assert set(audit.excluded) == set(copies)


@pytest.mark.parametrize("save", [torch.save, safetensors.torch.save_file])
def test_pruning_masks_are_applied(save, tmp_path):
    torch.manual_seed(0)
    net = nn.Sequential(nn.Linear(20, 10), nn.Conv1d(10, 4, 3), nn.Linear(5, 5), nn.Linear(5, 5))
    prune.l1_unstructured(net[0], "weight", 0.5)
    prune.random_unstructured(net[0], "bias", 3)
    prune.ln_structured(net[1], "weight", 1, n=2, dim=0)
    nn.utils.spectral_norm(net[2])
    parametrizations.spectral_norm(net[3])
    save({name: tensor.contiguous() for name, tensor in net.state_dict().items()}, tmp_path / "pruned")
    audit = eaic.audit(tmp_path / "pruned", GRID, units=True)
    for layer, name in ((0, "weight"), (0, "bias"), (1, "weight")):
        prune.remove(net[layer], name)
    assert_counts(audit, of_torch(net))
    assert audit.zeros == 100 + 3 + 30
    assert audit.to_frame().query("r == 0").loc["1.weight", "rows_below"] == 1
    assert "pruning mask" in audit.excluded["0.weight_mask"]


def test_names_that_only_resemble_buffers(tmp_path):
    kept = {"attn.bias": noise(8), "mask_token": noise(1, 1, 8), "position_embeddings.weight": noise(4, 8)}
    kept |= {"logit_scale": noise(), "latent.mean": noise(3), "conv.weight_v": noise(2, 2), "head.mu.weight": noise(2)}
    kept |= {"layers.0.mu.weight": noise(2), "block.ema.weight": noise(2), "opt_model.fc.weight": noise(2)}
    left = {
        "h.0.attn.bias": np.ones((1, 1, 4, 4), "f"),
        "h.0.attn.masked_bias": np.float32(-1e4),
        "rope.inv_freq": noise(4),
    }
    left |= {"position_ids": np.arange(4), "flags": np.ones(3, bool), "bn.running_var": noise(3)}
    audit = eaic.audit(files.as_safetensors(kept | left, tmp_path / "m"), GRID)
    assert_counts(audit, kept)
    assert set(audit.excluded) == set(left)


def test_include_and_exclude_override(tmp_path):
    a, b = ({"weight": noise(3, 3, seed=i), "running_var": noise(3, seed=i), "count": np.arange(2)} for i in (0, 1))
    path = files.as_safetensors({"a": a, "b": b}, tmp_path / "m")

    def names(**options):
        return set(eaic.audit(path, **options).names)

    assert names(include="a") == names(exclude="b") == {"a.weight"}
    assert names(include="b.running_var") == {"a.weight", "b.weight", "b.running_var"}
    assert names(include=["a", "a.running_var"]) == names(include="*", exclude="b") == {"a.weight", "a.running_var"}
    assert eaic.audit(path, exclude="b").excluded["b.weight"] == "not selected"
    for options, message in (({"include": "count"}, "aren't floats"), ({"exclude": "wieght"}, "matches no")):
        with pytest.raises(eaic.EAICError, match=message):
            names(**options)


@pytest.mark.parametrize(
    "layer",
    [
        {"qweight": np.ones((2, 2), "i4"), "qzeros": np.ones((1, 2), "i4"), "scales": noise(2)},
        {"weight": noise(4, 1).astype("bfloat16"), "weight.absmax": noise(2), "weight.quant_map": noise(16)},
        {"weight": np.ones((2, 2), "i1"), "SCB": noise(2)},
        {"weight": noise(2, 2).astype("float8_e4m3fn"), "weight_scale_inv": noise(1)},
        {"weight_packed": np.ones((2, 2), "i4"), "weight_scale": noise(2)},
        {"up_blocks": np.ones((2, 2), "u1"), "up_scales": np.ones(2, "u1")},
        {"weight": np.ones((2, 2), "u4"), "scales": noise(2), "biases": noise(2)},
    ],
)
def test_quantized_weights_are_refused_by_name(layer, tmp_path):
    path = files.as_safetensors(weights() | {"packed": layer}, tmp_path / "m")
    with pytest.raises(eaic.EAICError, match=f"quantized.*packed.{next(iter(layer))}"):
        eaic.audit(path)
    assert_counts(eaic.audit(path, GRID, exclude="packed"), weights())


def test_a_config_that_says_quantized_and_a_lora_adapter(tmp_path):
    files.as_safetensors(
        {"q": {"lora_A.weight": noise(2, 4), "lora_B.weight": noise(4, 2)}}, tmp_path / "a.safetensors"
    )
    (tmp_path / "config.json").write_text('{"quantization_config": null}')
    assert "LoRA adapter" in eaic.audit(tmp_path).findings[0]
    (tmp_path / "config.json").write_text('{"quantization_config": {"quant_method": "hqq"}}')
    with pytest.raises(eaic.EAICError, match="quantized with hqq"):
        eaic.audit(tmp_path)


def arrays(tree):
    return [np.asarray(leaf) for leaf in jax.tree.leaves(tree)]


P, Q = (jax.tree.map(jnp.asarray, weights(seed)) for seed in (0, 1))
TRAINED = TrainState.create(apply_fn=None, params=P, tx=optax.adam(0.1))


@pytest.mark.parametrize(
    ("saved", "counted"),
    [
        ({"model": TRAINED, "config": {"max_steps": 1e5}, "data": [noise(5, 5)], "extra": noise(3)}, P),
        ({"model": P, "params": {"lr": 0.1, "dropout": 0.2}}, P),
        ({"model": P, "metrics": {"loss": {"total": 900.0}}, "train_losses": [1.0, 2.0]}, P),
        ({"params": P, "head_params": Q}, (P, Q)),
        ({"params": P, "discriminator": Q}, (P, Q)),
        ({"params": P, "target_params": Q}, P),
        ({"G": P, "G_EMA": Q}, P),
        ({"ema": P, "best_fitness": np.float32(0.5)}, P),
        ({"net": P, "log_std": noise(3)}, (P, noise(3))),
        ({"optimizer": {"target": P, "state": {"param_states": Q}}}, P),
        (optax.LookaheadParams(P, Q), P),
        *[((P, make(0.1).init(P)), P) for make in (optax.rmsprop, optax.adagrad, optax.lion, optax.adadelta)],
        (jax.tree.map(lambda a: np.stack([a] * 4), {"params": P["layer_0"]}), P["layer_0"]),
        (
            jax.tree.map(lambda *a: np.stack(a), {"params": P["layer_0"]}, {"params": Q["layer_0"]}),
            (P["layer_0"], Q["layer_0"]),
        ),
    ],
)
def test_what_lies_beside_a_flax_model(saved, counted, tmp_path):
    assert_counts(eaic.audit(files.as_orbax(saved, tmp_path / "m"), GRID), arrays(counted))


@pytest.mark.parametrize("pure", [False, True])
def test_nnx_state_under_params_and_beside_its_average(pure, tmp_path):
    net, average = (nets.Regularized(nnx.Rngs(seed)) for seed in (0, 1))
    net(noise(9, 6) * 50)
    states = [nnx.to_pure_dict(nnx.state(each)) if pure else nnx.state(each) for each in (net, average)]
    path = files.as_orbax({"params": states[0], "ema": states[1]}, tmp_path / "m")
    assert_counts(eaic.audit(path, GRID), nnx.state(net, nnx.Param))
    loaded = eaic.load(path, like=eaic.from_nnx(average, "categorical")).to_nnx()
    assert loaded.norm.var[...].tolist() == net.norm.var[...].tolist()


def test_what_lies_beside_a_pytorch_model(tmp_path):
    net, other, centers = Tied(), nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4)), nn.Parameter(torch.randn(5, 2))
    optimizer = torch.optim.RMSprop(net.parameters())
    sum(parameter.sum() for parameter in net.parameters()).backward()
    optimizer.step()
    weights, state, long = net.state_dict(), optimizer.state_dict(), torch.arange(99.0)
    for saved, more in (
        ((weights, state), []),
        ({"model": weights, "solvers": [state], "curves": {"loss": long}, "params": {"class_weights": long}}, []),
        ({"weights": weights, "best_model": Tied().state_dict(), "scores": [long]}, []),
        ({"state_dict": weights, "disc_state_dict": other.state_dict()}, of_torch(other)),
        ({"model": weights, "centers": centers}, [centers.detach().numpy()]),
    ):
        torch.save(saved, tmp_path / "m")
        assert_counts(eaic.audit(tmp_path / "m", GRID), of_torch(net) + more)
    torch.save({"model": weights, "ema": Tied().state_dict()}, tmp_path / "m")
    assert_counts(
        eaic.audit(tmp_path / "m", GRID, include="ema", exclude=["model", "lm_head", "second"]), of_torch(Tied())
    )


def test_fixed_tables_and_modules_with_suggestive_names(tmp_path):
    kept = {f"{name}.weight": noise(4, 4, seed=i) for i, name in enumerate(["ema_attn", "opt", "text_opt", "a", "b"])}
    kept |= {"query.embed.weight": noise(9, 4), "doc.embed.weight": noise(9, 4), "learned.pe": noise(5, 4)}
    sines = np.stack([np.sin(np.arange(5.0)), np.cos(np.arange(5.0))], axis=1)
    left = {"pos.pe": sines, "tril": np.tri(4), "src_mask": np.triu(np.full((4, 4), -np.inf), 1)}
    audit = eaic.audit(files.as_safetensors(kept | left, tmp_path / "m"), GRID)
    assert_counts(audit, kept)
