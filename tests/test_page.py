import csv
import json
import shutil

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

import eaic_jax as eaic
from eaic_jax.report import page as page_module
from tests import files, oracles
from tests.files import flat, weights

AWKWARD = ["<img src=x onerror=document.title=1>", "</script>{{ 7 * 7 }}", "=1+1", '@a,"b"', "\x1b[2Jred\n", "$x^$ 名"]


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("Chromium is not on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-quic"])


def opened(browser, path):
    page, troubles = browser.new_page(), []
    page.on("request", lambda request: request.url == path.as_uri() or troubles.append(request.url))
    page.on("pageerror", lambda error: troubles.append(error))
    page.on("console", lambda message: troubles.append(message.text))
    page.goto(path.as_uri())
    assert [trouble for trouble in troubles if not str(trouble).startswith("data:")] == []
    assert page.evaluate("[...document.images].map(image => image.naturalWidth > 0)") == [True]
    return page


def test_the_page_shows_the_counts_and_sorts(browser, command, tmp_path):
    tree = weights()
    assert command("audit", files.as_safetensors(tree, tmp_path / "m"), "--html", tmp_path / "a.html")[0] == 0
    page, h = opened(browser, tmp_path / "a.html"), 0.1 * oracles.sigma(tree)
    assert f"k_eff is {oracles.k_eff(tree, h):,}" in page.inner_text("ul")
    column = page.locator("#heat thead th").all_inner_texts().index("0.1")
    shown = page.locator("#heat tbody tr", has_text="embed").locator("th, td").nth(column).inner_text()
    assert shown == f"{100 * np.mean(abs(tree['embed']['embedding']) <= h):.0f}"
    table, sizes = page.locator("section", has_text="Tensors"), {n: a.size for n, a in flat(tree).items()}

    def after_clicking(name):
        table.get_by_role("button", name=name).first.click()
        return table.locator("tbody td:first-child").all_inner_texts()

    assert [sizes[name] for name in after_clicking("k")] == sorted(sizes.values(), reverse=True)
    assert [sizes[name] for name in after_clicking("k")] == sorted(sizes.values())
    assert after_clicking("tensor")[1:7:2] == ["layer_0.bias", "layer_2.bias", "layer_10.bias"]
    assert after_clicking("gaussian_share")[-1] == after_clicking("gaussian_share")[-1] == "temperature"  # It has none.


@pytest.mark.parametrize("verb", ["audit", "diff"])
def test_names_stay_text(browser, command, tmp_path, verb):
    tree = {name: np.arange(4.0) for name in AWKWARD} | {"<b>.running_var": np.ones(1)}
    paths = [files.as_safetensors(tree, tmp_path / "<i>m")] * (1 + (verb == "diff"))
    status, out, _ = command(verb, *paths, "--html", tmp_path / "a.html", "--plot", tmp_path / "a.svg")
    spelled = {*AWKWARD[:4], "\\x1b[2Jred\\n", AWKWARD[5]}
    assert status == 0
    assert all(name in command(verb, *paths, "--by", "tensor")[1] for name in spelled)
    assert "\x1b" not in out
    page = opened(browser, tmp_path / "a.html")
    assert set(page.locator("section", has_text="Tensors").locator("td:first-child").all_inner_texts()) == spelled
    assert (page.locator("b, i").count(), page.locator("script").count()) == (0, 1)
    cells = {row["tensor"] for row in csv.DictReader(command(verb, *paths, "--format", "csv")[1].splitlines())}
    assert cells == {f"'{name}" if name[0] in "=@" else name for name in spelled}
    assert {row["name"] for row in json.loads(command(verb, *paths, "--format", "json")[1])["tensors"]} == set(AWKWARD)


def test_an_error_cannot_steer_the_terminal(command, tmp_path):
    (tmp_path / "m.index.json").write_text(json.dumps({"weight_map": {"w": "\x1b[2J.safetensors"}}))
    assert "\\x1b[2J" in command("audit", tmp_path / "m.index.json")[2]


def test_an_interrupted_write_leaves_the_old_file(tmp_path, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    (tmp_path / "a.html").write_text("old")
    monkeypatch.setattr("os.fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        page_module.write_html(eaic.audit(weights()), tmp_path / "a.html")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"a.html": "old"}


def test_a_page_never_replaces_a_checkpoint(tmp_path):
    paths = [files.as_safetensors(weights(), tmp_path / name) for name in ("a.html", "b.safetensors")]
    for path in paths:
        with pytest.raises(eaic.EAICError, match=r"checkpoint itself|not replaced"):
            eaic.write_html(eaic.audit(paths[0]), path)
    assert eaic.diff(*paths).overlap == 1
