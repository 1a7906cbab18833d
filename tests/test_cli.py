import csv
import json
import subprocess
import sys

import numpy as np
import pytest


def test_the_demo(tmp_path):
    done = subprocess.run(
        [sys.executable, "-m", "eaic_jax", "demo", "--out", tmp_path / "new", "--format", "json"],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    models = json.loads(done.stdout)["models"]
    assert [model["eaic"] for model in models] == sorted(model["eaic"] for model in models)
    best = models[0]
    assert best["eaic"] == pytest.approx(2 * best["k_eff"] - 2 * best["log_likelihood"])
    assert best["k_eff"] < 0.2 * best["k"]
    assert best["test_mse"] < 5.3  # The variance of the rings is 10.4.
    assert best["safe_test_mse"] < 1.05 * best["test_mse"]
    assert sorted(path.stem for path in (tmp_path / "new").glob("*.png")) == ["ranking", "sweep", "sweeps", "training"]


def test_the_demos_table(command, monkeypatch, tmp_path):
    from eaic_jax.experiments import demo

    monkeypatch.setattr(demo, "EPOCHS", 2)
    monkeypatch.setattr(demo, "STRENGTHS", (0.1,))
    status, out, _ = command("demo", "--out", tmp_path)
    assert status == 0
    assert all(word in out for word in ("L1(0.1), seed 1", "test_mse", "Kendall", "safe", "lowest"))


def digits(path, pixels=lambda x: x, **changes):
    rng = np.random.default_rng(0)
    x, y = rng.integers(0, 256, (160, 28, 28), np.uint8), rng.integers(0, 10, 160)
    np.savez(
        path, **{"x_train": pixels(x[:128]), "y_train": y[:128], "x_test": pixels(x[128:]), "y_test": y[128:]} | changes
    )
    return path


def test_reproduce_mnist_in_each_format_however_the_pixels_are_stored(command, tmp_path):
    def run(path, style):
        status, out, _ = command("reproduce", "mnist", "--data", path, "--epochs", 1, "--seeds", 2, "--format", style)
        assert status == 0
        return out

    path = digits(tmp_path / "digits.npz")
    models = json.loads(run(path, "json"))["models"]
    assert [(m["name"], m["k"], m["published_k"]) for m in models] == [
        ("SNN", 101770, 101770),
        ("DNN", 242762, 242762),
        ("DNN-Reg", 242762, 242762),
    ]
    for model in models:  # One step leaves them at chance.
        assert model["aic"] == pytest.approx(2 * model["k"] + 2 * 128 * np.log(10), abs=15)
        assert model["test_accuracy"] * 64 / 100 in range(65)
    scaled = digits(tmp_path / "scaled.npz", lambda x: x.reshape(-1, 784).astype("f") / 255)
    assert [float(row["eaic"]) for row in csv.DictReader(run(scaled, "csv").splitlines())] == pytest.approx(
        [m["eaic"] for m in models]
    )
    assert "222,926.91" in run(path, "table")


def written(path, content):
    path.write_bytes(content)
    return path


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: path, "No such file"),
        (lambda path: written(path, b"<html>"), "not a zip file"),
        (lambda path: written(path, digits(path).read_bytes()[:5000]), "not a zip file"),
        (lambda path: np.savez(path, images=[1]) or path, "x_train"),
        (lambda path: digits(path, x_train=np.array([{}])), "allow_pickle"),
        (lambda path: digits(path, lambda x: x[:, :14]), "28 x 28"),
        (lambda path: digits(path, y_train=np.full(128, 10)), "out of range"),
    ],
)
def test_a_bad_file_is_a_short_message_and_status_2(command, tmp_path, make, message):
    status, out, error = command("reproduce", "mnist", "--data", make(tmp_path / "bad.npz"))
    assert (status, out) == (2, "")
    assert message in error
    assert len(error.splitlines()) == 1


def test_a_folder_that_cannot_be_made(command, tmp_path):
    status, _, error = command("demo", "--out", written(tmp_path / "file", b"") / "plots")
    assert status == 2
    assert "Not a directory" in error
