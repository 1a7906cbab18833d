import doctest
import re
from pathlib import Path

import pytest

import eaic_jax as eaic
from eaic_jax.counting import counts

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize(
    "page",
    [
        "README.md",
        "docs/api.md",
        "docs/training.md",
        "docs/checkpoints.md",
        "docs/glms.md",
        "docs/choosing.md",
        "docs/scale.md",
    ],
)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks, names = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL), {"__name__": "example"}
    assert blocks
    for block in blocks:
        exec(compile(block, page, "exec"), names)
    if page == "README.md":
        assert names["table"].best.startswith("L1")
        assert names["sweep"].safe.test_accuracy > 0.75
        assert eaic.count(names["smaller"], h=0).k_eff == names["sweep"].safe.k_eff < names["sweep"].k / 2
        assert (tmp_path / "sweep.png").stat().st_size


def test_docstring_examples():
    failed, attempted = doctest.testmod(counts)
    assert (failed, attempted > 0) == (0, True)
