"""`write_html`: an audit or a diff as one page that needs no network."""

import base64
import hashlib
import io
from collections.abc import Iterator
from importlib import resources
from typing import Any

import jinja2
import numpy as np
from matplotlib.colors import to_hex

from eaic_jax.auditing.audit_results import CURVE, Audit
from eaic_jax.auditing.diff_results import Diff
from eaic_jax.auditing.findings import CAVEAT
from eaic_jax.core.display import Table, laid_out, printable
from eaic_jax.core.errors import EAICError
from eaic_jax.core.files import PAGES, Location, as_report, replacing
from eaic_jax.report.checkpoint_plots import HEAT, heat_title, plot_curves
from eaic_jax.report.drawing import render

_SHADES = 24
_SECTIONS = {"step": "Checkpoints", "layer": "Layers", "tensor": "Tensors", "unmatched": "Not compared"}


def _sortable(title: str, columns: dict[str, Any]) -> dict[str, Any]:
    """Numbers are shown rounded, so each cell also has the value to sort by."""
    laid = list(laid_out(Table(title, columns, whole=True)))
    cells = [
        zip(texts[1:], [None] * len(texts[1:]) if is_text else np.asarray(columns[texts[0]]).tolist(), strict=True)
        for texts, is_text in laid
    ]
    return {"title": title, "heads": [(t[0], is_text) for t, is_text in laid], "rows": list(zip(*cells, strict=True))}


def _tables(result: Audit | Diff) -> Iterator[dict[str, Any]]:
    yield _sortable("In total", result._long("total"))
    for by, title in (_SECTIONS | {"excluded": "Left out"}).items():
        if by in result._views():
            view = result._at_point(by)
            yield _sortable(f"{title}, at {result._at}" if by in ("layer", "tensor") else title, view)


def _page(result: Audit | Diff) -> str:
    image, layers, files = io.BytesIO(), result._layers, resources.files(__package__ or "")
    render(plot_curves(result), image, "svg")
    heat = np.nan_to_num(result._curves(layers))
    top = 1.0 if isinstance(result, Audit) else heat.max() or 1.0
    shades = np.ceil(np.sqrt(heat / top) * (_SHADES - 1)).astype(int)
    script = (files / "page.js").read_text("utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, undefined=jinja2.StrictUndefined)
    return environment.from_string((files / "page.html").read_text("utf-8")).render(
        title=printable(result._title),
        findings=map(printable, result.findings),
        caveat=CAVEAT,
        image=base64.b64encode(image.getvalue()).decode(),
        heat_title=heat_title(result),
        curve=[f"{r:g}" for r in CURVE],
        heat=zip(map(printable, layers.names), np.stack([100 * heat, shades], axis=-1).tolist(), strict=True),
        colours=[to_hex(HEAT(shade / (_SHADES - 1))) for shade in range(_SHADES)],
        tables=[table for table in _tables(result) if table["rows"]],
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )


def write_html(result: Audit | Diff, path: Location) -> None:
    """Write a self-contained page: the findings, the threshold curve, a heat map of layers and sortable tables."""
    if not isinstance(result, Audit | Diff):
        raise EAICError(f"write_html takes the result of audit or diff, but got a {type(result).__name__}.")
    sources = [result.source] if isinstance(result, Audit) else [result.first, result.second]
    with replacing(as_report(path, PAGES, sources)) as partial:
        partial.write_text(_page(result), "utf-8")
