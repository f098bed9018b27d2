"""The figure notebooks: public names, a stored picture, text fit to print, and no overwriting."""

import ast
import io
import re
import shutil
import sys

import matplotlib
import nbformat
import pandas as pd
import pytest
from matplotlib.text import Text
from PIL import Image
from processes import BIN, ROOT, call, run_cells

from worldreps import findings
from worldreps._plumbing.text_tables import read_table
from worldreps.analysis import MEASURES
from worldreps.panels import legend, page, render, tidy
from worldreps.prose import NUMBER

FIGURES = sorted(ROOT.glob("nbs/figures/[0-9]*/*.ipynb"))
every_notebook = pytest.mark.parametrize("path", FIGURES, ids=lambda path: path.stem)


def code_cells(path):
    return [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]


@every_notebook
def test_a_figure_notebook_uses_public_names_and_opens_with_its_pictures(path):
    cells = code_cells(path)
    imports = [node for cell in cells for node in ast.walk(ast.parse(cell.source)) if isinstance(node, ast.ImportFrom)]
    assert not [node.module for node in imports if "._" in node.module or any(n.name[0] == "_" for n in node.names)]
    assert any(cell.outputs for cell in cells)
    for cell in cells:
        assert bool(re.search(r"show\(\s*figure", cell.source)) == any(
            "image/png" in output.get("data", ()) for output in cell.outputs
        )


@every_notebook
def test_each_number_in_a_discussion_is_checked_by_the_last_cell_or_is_a_published_value_or_a_rules(path):
    cells, ledger = nbformat.read(path, 4).cells, read_table(ROOT / "reports/claims.csv")
    code = "".join(cell.source for cell in code_cells(path))
    judged = ledger[[f'"{claim}"' in code for claim in ledger.claim]]
    given = " ".join([cells[1].source, cells[-1].source, *judged.rule, *judged.published.dropna()])
    for cell in (cell for cell in cells if cell.source.startswith("## What we found")):
        text = re.sub(r"\]\(.*?\)|seed \d", "", cell.source)
        assert set(NUMBER.findall(text)) <= set(NUMBER.findall(given))


def test_figure_7_of_a_small_study_names_no_atlantis_and_no_correlation_and_shows_a_loss(tmp_path, monkeypatch):
    folder, drawn = shutil.copytree(ROOT / "reports/geometries/laptop", tmp_path / "results"), []
    tables = {name: read_table(folder / f"{name}.csv").query("world == 'ring'") for name in ("transfer", "single_cka")}
    tasks = tables["transfer"].tasks.unique()[:3]
    for name, other in ("transfer", "task"), ("single_cka", "other_tasks"):
        rows = tables[name][tables[name].tasks.isin(tasks) & tables[name][other].isin(tasks)]
        rows.assign(role="usual", unclipped=-0.5).to_csv(folder / f"{name}.csv", index=False)
    pd.DataFrame({"task": tasks, "accuracy": False}).to_csv(folder / "tasks.csv", index=False)
    monkeypatch.setattr(findings, "show", lambda figure, name, title, *rest: drawn.extend([figure, title]))
    run_cells(ROOT / "nbs/figures/2_atlantis/02_transfer.ipynb", {"study": folder})
    words = " ".join([drawn[1], *(text.get_text() for text in drawn[0].findobj(Text))])
    assert "similarity" in words and "r = " not in words and "Atlantis" not in words
    assert next(ax for ax in drawn[0].axes if ax.get_ylabel() == "transfer").get_ylim()[0] < -0.5


def test_the_controls_figure_has_room_for_svcca(tmp_path, monkeypatch):
    folder, drawn = shutil.copytree(ROOT / "reports/pretraining/laptop", tmp_path / "results"), []
    saved = read_table(folder / "convergence.csv").query("measure != 'svcca'")
    more = pd.concat([saved, saved.query("measure == 'cka'").assign(measure="svcca")])
    more.to_csv(folder / "convergence.csv", index=False)
    monkeypatch.setattr(findings, "show", lambda figure, *rest: drawn.extend(ax.get_title() for ax in figure.axes))
    run_cells(ROOT / "nbs/figures/1_pretraining/07_controls.ipynb", {"study": folder})
    assert drawn == [*sorted(MEASURES), "unseen regions"]


@pytest.mark.full
@pytest.mark.parametrize(
    "path", [path for path in FIGURES if "three_dimensions" not in path.name], ids=lambda path: path.stem
)
def test_no_text_is_under_6_points_when_printed_6_and_a_half_inches_wide(path, tmp_path, monkeypatch):
    smallest = []

    def measure(figure, *rest):
        texts = [text for text in tidy(figure).findobj(Text) if text.get_visible() and text.get_text().strip()]
        smallest.append(min(text.get_fontsize() for text in texts) * 6.5 / figure.get_figwidth())

    monkeypatch.setattr(findings, "show", measure)
    run_cells(path, {})
    assert smallest and min(smallest) >= 6


def test_a_figure_follows_the_users_settings_and_is_saved_only_where_asked(tmp_path):
    folder = shutil.copytree(ROOT / "reports/atlantis-laptop/laptop", tmp_path / "results")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    with matplotlib.rc_context({"savefig.dpi": 40, "figure.facecolor": "ivory"}):
        run_cells(ROOT / "nbs/figures/2_atlantis/07_steering.ipynb", {"study": folder, "out": tmp_path / "mine"})
    with Image.open(tmp_path / "mine/causal.png") as picture:
        assert picture.width < 9.1 * 40 and picture.convert("RGBA").getpixel((0, picture.height - 1))[:3] == (
            255,
            255,
            240,
        )
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_drawing_a_figure_needs_no_torch_dask_or_sympy():
    imports = {line for path in FIGURES for line in code_cells(path)[0].source.split("\n\n")}
    code = "\n".join([*imports, "import sys; print(*{'torch', 'dask', 'sympy', 'sklearn'} & sys.modules.keys())"])
    assert call(sys.executable, "-c", code).strip() == ""


@pytest.mark.full
def test_plain_papermill_redraws_a_figure_with_no_runs(tmp_path):
    words = [BIN / "papermill", ROOT / "nbs/figures/2_atlantis/02_transfer.ipynb", "out.ipynb", "-p", "out", "mine"]
    call(*words, "-p", "pdf", "True", cwd=tmp_path)
    assert (tmp_path / "mine/fig7.pdf").read_bytes().startswith(b"%PDF") and (tmp_path / "mine/fig7.png").exists()


def test_a_saved_figure_has_180_dots_an_inch_and_none_of_ours_spills_over_its_9_inches():
    (figure := page(2)).subplots()
    assert Image.open(io.BytesIO(render(figure, "a signature")["png"])).width == pytest.approx(9 * 180, rel=0.02)
    widths = [Image.open(path).width for path in (*ROOT.glob("reports/*.png"), *ROOT.glob("reports/*/*/*.png"))]
    assert min(widths) > 8.8 * 180 and max(widths) < 9.05 * 180


def test_a_legend_is_framed_on_a_panel_and_not_under_a_figure():
    (ax := (figure := page(2)).subplots()).scatter([0], [0], label="a seed")
    legend(ax)
    legend(figure)
    assert ax.get_legend().get_frame_on() and not figure.legends[0].get_frame_on()
    assert ax.get_legend().get_frame().get_facecolor()[3] == 0  # it hides nothing
