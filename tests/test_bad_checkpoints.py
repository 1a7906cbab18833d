import json
import os
import pickle
import shutil
import sys
import zipfile

import numpy as np
import pytest
import torch

import eaic_jax as eaic
from eaic_jax.auditing import audits
from eaic_jax.tensors.formats import orbax_folders
from tests import files
from tests.files import WRITERS, weights


def refusal(command, *arguments):
    status, out, error = command("audit", *arguments)
    assert (status, out, len(error.splitlines())) == (2, "", 1), error
    return error


def holding(content):
    return lambda path: path.write_bytes(content)


def with_header(change):
    def make(path):
        data = files.as_safetensors(weights(), path).read_bytes()
        length = int.from_bytes(data[:8], "little")
        header = json.loads(data[8 : 8 + length])
        change(header["embed.embedding"])
        text = json.dumps(header).encode()
        path.write_bytes(len(text).to_bytes(8, "little") + text + data[8 + length :])

    return make


def with_index(change):
    def make(path):
        index = files.as_shards(weights(), path) / "model.safetensors.index.json"
        files.as_safetensors(weights(), path.with_name("outside.safetensors"))
        index.write_text(json.dumps({"weight_map": json.loads(index.read_text())["weight_map"] | change(path)}))

    return make


def without(writer, name):
    return lambda path: (writer(weights(), path) / name).unlink()


def lying_npz(path):
    with zipfile.ZipFile(path, "w") as archive, archive.open("w.npy", "w") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": (10**12,)})


def several(path):
    path.mkdir()
    for name in ("best", "last"):
        files.as_safetensors(weights(), path / f"{name}.safetensors")


def unfinished(path):
    path.mkdir()
    files.as_orbax(weights(), path / "1").rename(path / "1.orbax-checkpoint-tmp")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda path: None, "doesn't exist"),
        (lambda path: path.mkdir(), "holds no checkpoint"),
        (os.mkfifo, "not an ordinary file"),
        (holding(b""), "is empty"),
        (holding(b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"), "Git LFS pointer"),
        (holding(b"GGUF\x03\0\0\0"), "GGUF"),
        (holding(b"<!DOCTYPE html>"), "web page"),
        (holding(b"\xff" * 7 + b"\x0f{}"), "can't be read as safetensors"),
        (holding(pickle.dumps(weights())), "is a pickle"),
        (with_header(lambda entry: entry.update(shape=[10**6, 10**6])), "can't be read as safetensors"),
        (with_header(lambda entry: entry.update(data_offsets=[0, 2**50])), "can't be read as safetensors"),
        (with_header(lambda entry: entry.update(dtype="F4", shape=[300, 48 * 8])), "'embed.embedding' holds F4"),
        (with_index(lambda _: {"temperature": "../outside.safetensors"}), "outside its folder"),
        (with_index(lambda path: {"temperature": str(path.with_name("outside.safetensors"))}), "outside its folder"),
        (with_index(lambda _: {"extra": "model-00001-of-00003.safetensors"}), "'extra'"),
        (with_index(lambda _: {"extra": 1}), "weight_map"),
        (without(files.as_shards, "model-00002-of-00003.safetensors"), "Missing 1 of the 3 shards"),
        (without(files.as_shards, "model.safetensors.index.json"), ".index.json is missing"),
        (without(files.as_orbax, "manifest.ocdbt"), "can't be read as an Orbax"),
        (without(files.as_orbax, "_METADATA"), "no _METADATA"),
        (unfinished, "save in progress"),
        (several, "best.safetensors, last.safetensors"),
        (lying_npz, "doesn't match its size"),
        (lambda path: files.as_npz({"a": np.array([{}])}, path), "is a pickle"),
        (lambda path: files.as_safetensors({"bn.running_var": np.ones(2)}, path), "No parameters are left"),
        (lambda path: files.as_safetensors({}, path), "no tensors"),
        (lambda path: files.as_safetensors({"w": np.ones(2, "c8")}, path), "complex"),
        (lambda path: torch.save({"w": torch.empty(2, device="meta")}, path), "meta device"),
        (lambda path: torch.save(torch.nn.Linear(2, 2), path), "state_dict()"),
        (
            lambda path: files.as_safetensors(
                {"a": np.array([np.inf]), "b": np.ones(2), "c": np.array([np.nan])}, path
            ),
            "NaN or infinite parameters in 'a', 'c'",
        ),
    ],
)
def test_the_cause_is_named(command, tmp_path, make, message):
    make(tmp_path / "model.safetensors")
    assert message in refusal(command, tmp_path / "model.safetensors", "--html", tmp_path / "page.html")
    assert not [path for path in tmp_path.iterdir() if path.suffix != ".safetensors"]


def test_unknown_formats_and_addresses(command, tmp_path):
    (tmp_path / "notes.txt").write_text("Some notes")
    assert "unknown format" in refusal(command, tmp_path / "notes.txt")
    assert "hf://org/name" in refusal(command, "hf://gpt2")
    assert "write hf://some/model" in refusal(command, "some/model")
    unfinished(tmp_path / "run")
    assert "save in progress" in refusal(command, tmp_path / "run/1.orbax-checkpoint-tmp")


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("writer", WRITERS)
def test_a_truncated_file(command, tmp_path, writer, streamed, monkeypatch):
    monkeypatch.setattr(orbax_folders, "STREAMED_FROM", 0 if streamed else 2**30)
    WRITERS[writer](weights(), tmp_path / "model")
    largest = max((path for path in tmp_path.rglob("*") if path.is_file()), key=lambda path: path.stat().st_size)
    os.truncate(largest, largest.stat().st_size // 2)
    assert "truncated" in refusal(command, tmp_path / "model")


@pytest.mark.parametrize("streamed", [False, True])
def test_a_lost_chunk_is_not_read_as_zeros(command, tmp_path, streamed, monkeypatch):
    monkeypatch.setattr(orbax_folders, "STREAMED_FROM", 0 if streamed else 2**30)
    (WRITERS["orbax files"](weights(), tmp_path / "model") / "embed.embedding/0.0").unlink()
    assert "missing" in refusal(command, tmp_path / "model")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float8_e4m3fn"])
def test_one_nan_in_a_large_tensor(counter, tmp_path, dtype):
    tree = {"good": np.ones(2**18, dtype), "bad": np.ones(2**18, dtype)}
    tree["bad"][-1] = np.nan
    with pytest.raises(eaic.EAICError, match=r"parameters in 'bad'\."):
        eaic.audit(files.as_safetensors(tree, tmp_path / "m"))


class Planted:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize(
    "write",
    [
        torch.save,
        lambda tree, path: torch.save(tree, path, _use_new_zipfile_serialization=False),
        lambda tree, path: path.write_bytes(pickle.dumps(tree)),
        lambda tree, path: files.as_npz(tree, path),
    ],
)
def test_nothing_in_a_file_is_run(command, tmp_path, write):
    write({"w": Planted(tmp_path / "ran")}, tmp_path / "model")
    assert "pickle" in refusal(command, tmp_path / "model")
    assert not (tmp_path / "ran").exists()


def test_pytorch_must_be_there_and_safe(command, tmp_path, monkeypatch):
    path = files.as_state_dict(weights(), tmp_path / "model.pt")
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.9.1"))
    assert "Upgrade" in refusal(command, path)
    monkeypatch.setitem(sys.modules, "torch", None)
    assert "pip install" in refusal(command, path)


def test_a_file_that_is_replaced_while_it_is_read(command, tmp_path, monkeypatch):
    path, count = files.as_safetensors(weights(), tmp_path / "model"), audits.count_tensors

    def replace_then_count(*arguments, **options):
        shutil.move(files.as_safetensors(weights(1), tmp_path / "next"), path)
        return count(*arguments, **options)

    monkeypatch.setattr(audits, "count_tensors", replace_then_count)
    assert "changed while it was being read" in refusal(command, path)


@pytest.mark.parametrize("writer", WRITERS)
def test_the_input_is_never_changed(command, tmp_path, writer):
    path = WRITERS[writer](weights(), tmp_path / "model.html")

    def state():
        return {each: each.is_file() and each.read_bytes() for each in tmp_path.rglob("*")}

    before = state()
    assert command("audit", path, "--units")[0] == command("diff", path, path)[0] == 0
    refusal(command, path, "--html", path)
    assert state() == before
