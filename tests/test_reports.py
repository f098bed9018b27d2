"""The smoke sweep from end to end, the committed reports and models, and the 3D page in a browser."""

import io
import re
import shutil

import nbformat
import numpy as np
import pandas as pd
import pytest
from PIL import Image
from processes import BIN, ROOT, call, finish, start

from worldreps._launch import find_notebook
from worldreps._ledger import finished
from worldreps._rules import judge
from worldreps._store import is_complete, is_shipped, start_afresh
from worldreps._studies import STUDIES, open_results
from worldreps._summary import publish
from worldreps._tabular import read_table
from worldreps.analysis import probe
from worldreps.cities._claims import CLAIMS
from worldreps.cities._views import page, views
from worldreps.finetuning import plan_finetuning
from worldreps.job import plan
from worldreps.pretrained import load
from worldreps.pretraining import ask, pretrain

SMOKE = [BIN / "worldreps", "sweep", "all", "--preset", "smoke", "--seeds", "0"]


def contents(folder, pattern):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob(pattern)}


def broken_links(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text("utf-8"))
    assert links
    return [link for link in links if not (page.parent / link).exists()]


def train_here(step):
    """Run a step's notebook with no kernel, as far as the cell that finishes its run."""
    for need in step.needs:
        train_here(need)
    names = {}
    for cell in nbformat.read(find_notebook(step.notebook), 4).cells:
        if cell.cell_type == "code" and not cell.source.startswith("%") and not is_complete(step.folder):
            exec(cell.source, names)
            names |= step.parameters if "parameters" in cell.metadata.get("tags", ()) else {}
    assert is_complete(step.folder)


@pytest.mark.full
def test_the_smoke_sweep_makes_every_figure_and_needs_its_runs_only_once(tmp_path):
    """A kernel takes longer to start than a smoke job to train. So the command gets one of each kind and world."""
    every = [(STUDIES[name].lab.source, step) for name in STUDIES for step in open_results(name, "smoke", "0").steps]
    needed = {need.folder for _, step in every for need in step.needs}
    left = {step.folder for step in {(w, s.notebook): s for w, s in every if s.folder not in needed}.values()}
    for _, step in every:
        if step.folder not in left:
            train_here(step)
    jobs = len({step.folder for _, step in every})
    status, _, err = finish(start(*SMOKE, cwd=tmp_path))
    assert status == 0 and f"{len(left)}/{len(left)} jobs done" in err, err
    assert {step.notebook for _, step in every if step.folder in left} == {step.notebook for _, step in every}
    reports, folder = tmp_path / "reports", tmp_path / "reports/pretraining/smoke-seeds-0"
    figures = {*(f"fig{number}" for number in (1, 2, 3, 4, 5, 6, 9)), "all-tasks", "controls", "inside"}
    assert {path.stem for path in folder.glob("*.png")} == figures and (folder / "views.html").exists()
    own = {"atlantis": {"islands", "why-distance"}, "atlantis-laptop": {"recipes", "variations", "updates"}}
    for study, figures in own.items():
        figures |= {"fig7", "fig8", "placement", "causal", "cures"}
        assert {path.stem for path in reports.glob(f"{study}/*/*.png")} == figures
        assert any(reports.glob(f"{study}/*/*.html"))
    assert (reports / "atlantis-search/smoke/search.png").exists()  # no suffix: seed 0 is this whole study
    for study in "permutations", "integers", "evidence", "boolean":
        assert {path.stem for path in reports.glob(f"{study}/*/*.png")} == set(STUDIES[study].lab.captions)
    ledger = read_table(reports / "claims.csv")
    assert set(CLAIMS) < set(ledger.claim) and len(ledger) == sum(len(study.claims) for study in STUDIES.values())
    assert set(ledger.verdict) == {"inconclusive"} and not broken_links(reports / "README.md")
    assert f"{jobs} jobs: {jobs} done, 0 left." in call(*SMOKE, "--dry-run", cwd=tmp_path)

    tables, drawn = contents(reports, "*.csv"), (folder / "fig5.png").read_bytes()
    (folder / "fig5.png").unlink()
    words = [BIN / "papermill", ROOT / "nbs/figures/fig5.ipynb", "out.ipynb", "-p", "preset", "smoke", "-p", "seeds"]
    call(*words, "0", "-p", "runs", "empty", "-p", "reports", reports, "-p", "pdf", "True", cwd=tmp_path)
    assert (folder / "fig5.png").read_bytes() == drawn and (folder / "fig5.pdf").read_bytes().startswith(b"%PDF")
    assert contents(reports, "*.csv") == tables


def test_the_committed_verdicts_and_pages_follow_from_the_committed_tables(tmp_path):
    reports = shutil.copytree(ROOT / "reports", tmp_path / "reports")
    folders = finished(reports)
    assert folders
    for folder, about in folders.items():
        results = open_results(*(about[key] for key in ("study", "preset", "seeds", "settings")), tmp_path, reports)
        again, saved = pd.DataFrame(judge(results)), read_table(folder / "verdicts.csv")
        for column in "claim", "rule", "each_holds", "verdict":
            assert again[column].tolist() == saved[column].tolist()
        assert np.allclose(again.measured, saved.measured, rtol=1e-4, equal_nan=True)
    before = contents(reports, "README.md"), (reports / "claims.csv").read_bytes()
    publish(reports, STUDIES)
    assert (contents(reports, "README.md"), (reports / "claims.csv").read_bytes()) == before
    assert not broken_links(ROOT / "reports/README.md") and not broken_links(ROOT / "README.md")


@pytest.mark.parametrize("preset", ["laptop", "demo"])
def test_a_shipped_model_holds_the_map_that_it_says(preset):
    run = load(preset)
    assert len(run.tasks) == 7 and run.record["command"] == f"worldreps run --preset {preset} --tasks all --seed 0"
    assert probe(run.representations(), run.probed.xy).r2 == pytest.approx(run.metrics["probe_r2"], abs=1e-3)
    assert run.metrics["probe_r2"] > 0.95 and probe(run.representations(0), run.probed.xy).r2 < 0.1
    assert all(run.decoded(step).shape == (len(run.probed), 2) for step in run.curves.step)


@pytest.mark.parametrize(("seed", "name"), enumerate(["faithful", "faithful-1", "faithful-2"]))
def test_a_faithful_parent_is_copied_and_never_trained(seed, name, monkeypatch):
    monkeypatch.setattr("worldreps.pretraining.Experiment", None)
    job = plan("faithful", seed=seed)
    run = pretrain(job)
    assert run.folder.name == job.name == load(name).folder.name and run.folder != load(name).folder
    assert probe(run.representations(), run.probed.xy).r2 == pytest.approx(run.metrics["probe_r2"], abs=1e-3)
    test = job.tests[0]
    assert test.score(ask(run.model(), run.tokenizer, test)) == pytest.approx(run.metrics["scores"]["distance"], 0.1)
    assert plan_finetuning(job, "angle").name == plan_finetuning(load(name), "angle").name


def test_forcing_a_shipped_parent_makes_way_for_training_it():
    folder = pretrain(plan("faithful")).folder
    start_afresh(folder)
    assert not is_shipped(folder) and not is_complete(folder)


def test_the_shipped_models_are_under_25_mb():
    assert 1e6 < sum(path.stat().st_size for path in (ROOT / "models").rglob("*") if path.is_file()) < 25e6


@pytest.mark.full
def test_the_3d_page_works_offline_and_its_menu_changes_the_picture(chromium, tmp_path):
    folder = ROOT / "reports/pretraining/laptop"
    cities = read_table(folder / "cities.csv").assign(name="</script><script>window.ran = 1</script>")
    (tmp_path / "views.html").write_text(page(views(read_table(folder / "single_points.csv"), cities, "")), "utf-8")
    tab, trouble = chromium.new_page(offline=True), []
    tab.set_default_timeout(120_000)
    tab.on("pageerror", lambda error: trouble.append(error))
    tab.on("request", lambda request: request.url.startswith("http") and trouble.append(request.url))
    tab.goto((tmp_path / "views.html").as_uri())

    def coloured():
        pixels = np.asarray(Image.open(io.BytesIO(tab.locator("#scene2 canvas").screenshot())).convert("RGB"))
        return np.ptp(pixels, axis=-1) > 100

    before = coloured()
    tab.locator(".updatemenu-header").click()
    tab.locator(".updatemenu-dropdown-button", has_text="inside").click()
    tab.locator(".updatemenu-dropdown-button").first.wait_for(state="detached")
    after = coloured()
    assert before.sum() > 500 and (before != after).sum() > 500
    assert not trouble and tab.evaluate("window.ran") is None
