"""Printing, plotting, progress bars and a polite import."""

import dataclasses
import io
import pickle
import sys

import numpy as np
import optax
import pytest

import eaic_jax as eaic
from eaic_jax.core import progress
from tests import nets, oracles

AWKWARD = "<b>$\\x^$ [red]\x1b[2J"
DATA = eaic.Data(*nets.regression())


@pytest.fixture(scope="module")
def results():
    penalties = {AWKWARD: eaic.L2(0.1), "plain": eaic.L2(0.01), "diverges": eaic.L2(1e9)}
    models = eaic.train(nets.make_linear, DATA, optimizer=optax.sgd(0.1), penalties=penalties, epochs=8)
    model = models["plain, seed 0"]
    return {
        "population": models,
        "counts": eaic.count({AWKWARD: np.arange(9.0), "none": np.zeros(0)}, np.linspace(0, 2, 500)),
        "one count": eaic.count(np.zeros(3), h=0),
        "score": eaic.score(model, DATA),
        "sweep": eaic.sweep(model, DATA, test=DATA),
        "per tensor": eaic.sweep(model, DATA, [0.1], sigma="tensor"),
        "paper": eaic.sweep(model, DATA, prune=False),
        "sweeps": eaic.sweep(models, DATA, test=DATA),
        "papers": eaic.sweep(models, DATA, prune=False),
        "comparison": eaic.compare(models, DATA, test=DATA),
    }


def test_results_print_convert_and_stay_as_they_are(results):
    for result in (*results.values(), results["sweep"].safe):
        text, page = repr(result), result._repr_html_()
        assert 4 <= len(text.splitlines()) < 80
        assert "\x1b" not in text + page
        assert "<table>" in page
        assert "<b>$" not in page
        assert len(result.to_frame())
        assert repr(pickle.loads(pickle.dumps(result))) == text
        with pytest.raises(dataclasses.FrozenInstanceError):
            result.k = 0
    assert "<b>$\\x^$ [red]\\x1b[2J" in repr(results["comparison"])
    assert f"{results['score'].eaic:,.2f}" in repr(results["score"])
    with pytest.raises(ValueError, match="read-only"):
        results["sweep"].k_eff[0] = 0


def test_every_result_plots(results):
    for result in results.values():
        assert eaic.plot(result)._repr_png_().startswith(b"\x89PNG")
    sweep = results["sweep"]
    lines = {line.get_label().split(":")[0]: line for line in eaic.plot(sweep).axes[1].lines}
    np.testing.assert_array_equal(lines["pruned EAIC"].get_xydata(), np.c_[sweep.h, sweep.pruned_eaic])
    assert lines["safe"].get_xdata()[0] == sweep.safe.h
    with pytest.raises(eaic.EAICError, match="Can't plot"):
        eaic.plot(DATA)


@pytest.mark.parametrize("terminal", [False, True])
def test_progress_shows_on_a_terminal_only(monkeypatch, capsys, terminal):
    stream = io.StringIO()
    stream.isatty = lambda: terminal
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(progress, "DELAY_SECONDS", 0)
    monkeypatch.setattr(sys, "stderr", stream)
    eaic.train(nets.make_linear, DATA, epochs=2)
    assert ("Training" in stream.getvalue()) if terminal else not stream.getvalue()
    assert not capsys.readouterr().out


def test_importing_and_counting_load_nothing_heavy_and_change_no_setting():
    code = """
import pickle
import sys, eaic_jax, eaic_jax.cli.app
assert "jax" not in sys.modules
import jax, numpy as np
before = dict(jax.config.values)
model = eaic_jax.from_function(lambda p, x: x * p[0], np.ones(10**5, "f"), "gaussian")
repr(eaic_jax.score(model, eaic_jax.Data([1, 2, 3], [1, 3, 2])))
print(jax.config.values == before, [name for name in ("flax", "pandas", "matplotlib") if name in sys.modules])
"""
    assert oracles.run_python(code) == "True []"


def test_a_log_axis_without_zero_starts_near_the_first_threshold():
    counts = eaic.count({"w": np.arange(9.0)}, h=np.geomspace(0.0014, 0.14, 8))
    assert 0.001 < eaic.plot(counts).axes[0].get_xlim()[0] < 0.0014
