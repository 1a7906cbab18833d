"""Table files as people save them give the clean file's fit, or a message that names the cause."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import eaic_jax as eaic
from eaic_jax.tables.cells import as_number
from tests.glms import table

ROWS = table("counts")[["x1", "g", "years", "y"]].assign(value=lambda t: np.round(t["years"] * 1234.5, 2))
ROWS.loc[[4, 9], "x1"] = np.nan
ROWS = ROWS.rename(columns={"x1": "âge du conducteur"})
FORMULA = "y ~ âge du conducteur + g + log(value)"
TEXT = ROWS.to_csv(index=False)
EUROPEAN = ROWS.to_csv(index=False, sep=";", decimal=",")


def with_line(number, change, text=TEXT):
    lines = text.splitlines()
    lines[number - 1] = change(lines[number - 1])
    return "\n".join(lines)


def with_value(style, **options):
    return ROWS.assign(value=ROWS["value"].map(style)).to_csv(index=False, **options)


def workbook(path, rows=ROWS):
    with pd.ExcelWriter(path, engine="openpyxl") as writer:
        pd.DataFrame([["Read me"]]).to_excel(writer, sheet_name="Notes", index=False, header=False)
        pd.DataFrame([["Claims by g", "2024"]]).to_excel(writer, sheet_name="Data", index=False, header=False)
        rows.to_excel(writer, sheet_name="Data", index=False, startrow=2, startcol=1, na_rep="n/a")


FORMS = {
    "plain": TEXT,
    "tabs": ROWS.to_csv(index=False, sep="\t"),
    "tabs and decimal commas": ROWS.to_csv(index=False, sep="\t", decimal=","),
    "semicolons": ROWS.to_csv(index=False, sep=";"),
    "decimal commas": EUROPEAN,
    "quoted decimal commas": ROWS.to_csv(index=False, decimal=","),
    "byte-order mark and CRLF": "\ufeff" + EUROPEAN.replace("\n", "\r\n"),
    "CR": TEXT.replace("\n", "\r"),
    "Windows-1252": EUROPEAN.encode("cp1252"),
    "UTF-16": ROWS.to_csv(index=False, sep="\t").encode("utf-16"),
    "decomposed accent": TEXT.replace("â", "a\u0302"),
    "empty rows": "\n" + TEXT.replace("\n", "\n\n,,,,\n", 5) + "\n\n",
    "title": "Claims y, by g and value and years\n\n" + EUROPEAN,
    "padded title": "Claims;;;;\nExported 2024-01-05;;;;\n" + EUROPEAN,
    "Excel's hint": "sep=;\n" + EUROPEAN,
    "capitals": with_line(1, str.upper),
    "minus signs": TEXT.replace("-", "\u2212"),
    "spaces": TEXT.replace(",", " , "),
    "all quoted": ROWS.to_csv(index=False, quoting=1),
    "index and trailing separator": ROWS.to_csv().replace("\n", ",\n"),
    "total and note": TEXT + "Total,,400,900,5e5\n\nSource: our ledger\n",
    "subtotals": pd.concat(
        [
            pd.concat([part, part.sum(numeric_only=True).to_frame().T.assign(g=f"Total {i}")])
            for i, part in enumerate((ROWS[:90], ROWS[90:]))
        ]
    ).to_csv(index=False),
    "a total with no label": TEXT + f",,{ROWS['years'].sum()},{ROWS['y'].sum()},\n",
    "notes that most rows lack": with_line(1, lambda line: f"{line},notes", with_line(3, lambda line: f"{line},late")),
    "thousands": with_value("${:,.2f}".format),
    "European thousands": with_value(
        lambda v: f"{v:,.2f} €".translate(str.maketrans(",.", ".,")), sep=";", decimal=","
    ),
    **{
        f"missing as {word}": ROWS.to_csv(index=False, na_rep=word)
        for word in ("NA", "#N/A", "null", ".", "-", "None", "?")
    },
    "Parquet": lambda path: ROWS.to_parquet(path),
    "xlsx": workbook,
}


def run(command, path, content, *options, formula=FORMULA):
    if callable(content):
        content(path.with_suffix(".xlsx"))
        path.with_suffix(".xlsx").rename(path)
    else:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return command(
        "glm", path, "--formula", formula, "--family", "poisson", "--exposure", "years", "--format", "json", *options
    )


@pytest.mark.parametrize("form", FORMS)
def test_the_clean_files_result(form, command, tmp_path):
    clean = eaic.glm(FORMULA, ROWS, "poisson", exposure="years")
    status, out, error = run(command, tmp_path / "rows.dat", FORMS[form])
    assert status == 0, error
    found = json.loads(out)
    assert (found["dropped"], found["models"][0]["n"]) == (2, 198)
    assert [term["estimate"] for term in found["models"][0]["coefficients"]] == pytest.approx(
        clean.coefficients.tolist()
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (with_line(150, lambda line: f"{line}x"), "x' in row 150, but the column holds numbers"),
        ("Title\n\n" + with_line(7, lambda line: f"{line} approx", EUROPEAN), "approx' in row 9, but the column holds"),
        (with_line(30, lambda line: f"{line},5"), "Row 30"),
        (lambda path: workbook(path, ROWS.astype(object).replace({8: "eight"})), "'y' is 'eight' in row 4"),
        (TEXT.replace(",a,", ",north,").replace("north", "North", 1), "'North' in row 3, but 'north' elsewhere"),
        (with_line(30, lambda line: line.partition(",")[2]), "Row 30"),
        (with_value("{:.0f} kg".format), "kg' in row 2"),
        (TEXT.replace("value", "valeu"), "no column 'value'. Choose from"),
        (TEXT.replace("value", "g"), "2 columns named 'g'"),
        (ROWS.to_csv(index=False, sep=" "), "--sep"),
        (TEXT.partition("\n")[2], "--skip-rows"),
        (TEXT.partition("\n")[0], "No rows are left"),
        ("", "no rows"),
        (b"PK\x03\x04 not a workbook", "can't be read"),
    ],
)
def test_the_cause_is_named(content, message, command, tmp_path):
    status, out, error = run(command, tmp_path / "rows.csv", content)
    assert (status, out, len(error.splitlines())) == (2, "", 1)
    assert message in error


@pytest.mark.parametrize(("sep", "mark"), [";.", ";,", "\t.", ",,"])
def test_a_mark_that_may_group_thousands_needs_the_option(sep, mark, command, tmp_path):
    lines = ["y;years;month;x", *(f'{i % 3};1;0{i + 1}.2020;"{i + 1}{mark}250"' for i in range(9))]
    text = "\n".join(lines).replace(";", sep)
    status, _, error = run(command, tmp_path / "rows.csv", text, formula="y ~ x")
    assert status == 2
    assert f"'1{mark}250' in row 2" in error
    assert "--decimal" in error
    slopes = {}
    for decimal in ".,":
        out = run(command, tmp_path / "rows.csv", text, "--decimal", decimal, formula="y ~ x")[1]
        slopes[decimal == mark] = json.loads(out)["models"][0]["coefficients"][1]["estimate"]
    assert slopes[True] == pytest.approx(1000 * slopes[False])


def test_the_options_and_a_path_in_python(command, tmp_path):
    text = "y years\n" + ROWS.to_csv(index=False, sep=" ").replace("â", "a")
    options = ("--sep", " ", "--skip-rows", 1, "--encoding", "ascii")
    found = json.loads(run(command, tmp_path / "rows.txt", text, *options, formula="y ~ `age du conducteur`")[1])
    (tmp_path / "rows.csv").write_text(EUROPEAN)
    fit = eaic.glm("y ~ âge du conducteur", tmp_path / "rows.csv", "poisson", exposure="years")
    assert found["models"][0]["aic"] == fit.score.aic


def test_text_in_a_file_is_never_run_and_stays_text(command, tmp_path):
    name = f"__import__('os').mkdir(r'{tmp_path / 'ran'}')"
    rows = ROWS[["y", "years"]].assign(**{name: np.arange(200.0), "g": ["\x1b[2Ja", "=b"] * 100})
    (tmp_path / "rows.csv").write_text(rows.to_csv(index=False))
    status, out, _ = command("glm", tmp_path / "rows.csv", "--formula", "y ~ . - 1")
    assert (status, "\x1b" in out, "mkdir" in out, (tmp_path / "ran").exists()) == (0, False, True, False)


def test_codes_and_levels():
    rows = pd.DataFrame(
        {"y": np.arange(40.0) ** 0.5, "cover": ["None", "Full"] * 20, "kids": ["0", "1", "2", "3+"] * 10}
    )
    assert eaic.glm("y ~ cover", rows).score.n == 40
    assert eaic.glm("y ~ C(kids)", rows).score.k == eaic.glm("y ~ kids", rows.replace("3+", "3")).score.k == 5
    with pytest.raises(eaic.EAICError, match=r"'3\+' in row 3.*C\(kids\)"):
        eaic.glm("y ~ kids", rows)
    with pytest.raises(eaic.EAICError, match="decimal=','"):
        eaic.glm("y ~ x", rows.assign(x=[f"{i},5" for i in range(40)]))


@given(st.floats(-1e9, 1e9), st.sampled_from(["{:.3f}", "{:,.3f}", "{:.17e}", " {:+.3f} "]), st.booleans())
def test_numbers_come_back(value, style, comma):
    text = style.format(value)
    expected = float(text.replace(",", ""))
    assert as_number(text.translate(str.maketrans(",.", ".,")) if comma else text, "," if comma else ".") == expected


def test_a_file_and_the_frame_that_wrote_it_are_alike(tmp_path):
    rng = np.random.default_rng(0)
    choices = {
        "code": ["1.1", "1.10", "01.1"],
        "kids": ["None", "1", "2"],
        "band": [2, 10, 33],
        "cover": ["Total", "Part"],
    }
    rows = pd.DataFrame({name: rng.choice(values, 90) for name, values in choices.items()})
    rows = rows.assign(a=rng.random(90) < 0.5, b=rng.random(90) < 0.5, y=rng.poisson(2, 90))
    rows.to_csv(tmp_path / "rows.csv", index=False)
    formula = "y ~ C(code) + C(kids) + C(band) + cover + I(a + b)"
    fits = [eaic.glm(formula, source) for source in (rows, tmp_path / "rows.csv")]
    assert (fits[0].score, fits[0].score.n, fits[0].score.k) == (fits[1].score, 90, 10)
    assert fits[0].predict(tmp_path / "rows.csv") == pytest.approx(fits[1].predict(rows))
    assert [fits[1].predict(rows[i : i + 1])[0] for i in range(6)] == pytest.approx(fits[1].predict()[:6])
    banded = eaic.glm("y ~ band", rows.astype({"band": "category"}))
    assert banded.predict({"band": ["10", "2"]}) == pytest.approx(rows.groupby("band")["y"].mean()[[10, 2]].to_numpy())
    assert set(fits[0].data.in_memory.x[:, -1]) == {0, 1, 2}
    with pytest.raises(eaic.EAICError, match="a number stored as text"):
        eaic.glm("y ~ age", rows.assign(age=rng.integers(18, 60, 90).astype(str)))
