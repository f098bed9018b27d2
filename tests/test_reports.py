"""The smoke sweep from end to end, the committed reports and models, and the 3D page in a browser."""

import re
import shutil
from dataclasses import replace
from html import unescape

import numpy as np
import pandas as pd
import pytest
from processes import BIN, ROOT, finish, run_cells, start
from safetensors.numpy import load_file

from worldreps._plumbing.files import at_step
from worldreps._plumbing.launch import find_notebook
from worldreps._plumbing.text_tables import read_table
from worldreps._runs.folders import is_complete, is_shipped, start_afresh
from worldreps._studies.finetune_tables import placement_rows
from worldreps._studies.pages import publish, read_papers
from worldreps._studies.rules import judge
from worldreps.analysis import probe
from worldreps.cities._atlantis_claims import OF_THE_CONTROLS
from worldreps.cities._claims import CLAIMS
from worldreps.config import get_config
from worldreps.findings import Findings, finished
from worldreps.finetuning import plan_finetuning
from worldreps.job import plan
from worldreps.pretrained import load
from worldreps.pretraining import ask, pretrain
from worldreps.report import write_report
from worldreps.study import STUDIES, plan_sweep
from worldreps.world import real_world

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
    if not is_complete(step.folder):
        run_cells(find_notebook(step.notebook), step.parameters, step.packed)
    assert is_complete(step.folder)


@pytest.mark.full
def test_the_smoke_sweep_makes_every_figure_and_needs_its_runs_only_once(tmp_path, coarse):
    """A kernel takes longer to start than a smoke job to train. So the command gets one of each kind and world."""
    every = [(name.split("-")[0], step) for name in STUDIES for step in plan_sweep(name, "smoke", "0").steps]
    needed = {need.folder for _, step in every for need in step.needs}
    left = {step.folder for step in {(w, s.notebook): s for w, s in every if s.folder not in needed}.values()}
    for _, step in every:
        if step.folder not in left:
            train_here(step)
    status, _, err = finish(start(*SMOKE, cwd=tmp_path))
    assert status == 0 and f"{len(left)}/{len(left)} jobs done" in err, err
    assert {step.notebook for _, step in every if step.folder in left} == {step.notebook for _, step in every}
    reports = tmp_path / "reports"
    for name, study in STUDIES.items():
        drawn, committed = (
            {path.name for path in root.glob(f"{name}/*/*.png")} for root in (reports, ROOT / "reports")
        )
        assert drawn == committed and bool(drawn) == bool(study.figures), name
    ledger = read_table(reports / "claims.csv")
    assert set(CLAIMS) < set(ledger.claim) and set(ledger.verdict) == {"inconclusive"}
    assert len(list(reports.glob("*/*/views.html"))) == 2 and (reports / "diversity.png").exists()
    assert not [link for page in reports.rglob("*.md") for link in broken_links(page)]


@pytest.mark.full
@pytest.mark.parametrize("study", STUDIES)
def test_a_study_can_be_planned_at_its_own_preset_and_has_as_many_runs_as_were_committed(study):
    results = plan_sweep(study)
    first = results.study.tables[0]
    wanted = {step.folder: step.seed for step in results.steps if first.wanted(step)}
    assert sorted(wanted.values()) == sorted(Findings(study)[first.name].seed) != []


def test_the_whole_worlds_tables_hold_the_fine_tunes_that_each_seed_is_meant_to_get():
    sweep, found = plan_sweep("atlantis-whole", "smoke"), Findings("atlantis-whole")
    tables = {table.name: table for table in sweep.study.tables}
    for name in "finetuned_models", "pair_models", "transfer", "pair_transfer", "placement":
        planned = [(step.seed, "+".join(step.job.names)) for step in sweep.steps if tables[name].wanted(step)]
        assert planned == [*dict.fromkeys(zip(found[name].seed, found[name].tasks))], name


def test_the_committed_verdicts_and_pages_follow_from_the_committed_tables(tmp_path):
    reports = shutil.copytree(ROOT / "reports", tmp_path / "reports")
    folders = finished(reports)
    assert {about["study"] for about in folders.values()} == set(STUDIES)
    for folder, about in folders.items():
        found, study = Findings(folder), STUDIES[about["study"]]
        again, saved = pd.DataFrame(judge(found, *each) for each in study.claims.values()), found["verdicts"]
        assert saved.claim.tolist() == list(study.claims)
        for column in ("rule", "each_holds", "verdict", "history") * bool(study.claims):
            assert again[column].tolist() == saved[column].tolist()
        assert not study.claims or np.allclose(again.measured, saved.measured, rtol=1e-4, equal_nan=True)
        assert {path.stem for path in folder.glob("*.csv")} <= {"verdicts", *(table.name for table in study.tables)}
    (tmp_path / "nbs").symlink_to(ROOT / "nbs")
    before = contents(reports, "*.md"), (reports / "claims.csv").read_bytes()
    publish(reports)
    assert (contents(reports, "*.md"), (reports / "claims.csv").read_bytes()) == before


def test_a_claim_that_was_judged_again_on_the_whole_world_gives_its_true_earlier_verdict():
    largest_first = "pretraining-faithful", "atlantis", "atlantis-why", "pretraining"
    again = "pretraining-whole", "pretraining-crossing", "atlantis-whole", "atlantis-why-whole"
    earlier = pd.concat(Findings(name)["verdicts"] for name in largest_first).drop_duplicates("claim")
    later = pd.concat(Findings(name)["verdicts"] for name in again)
    later = later[~later.claim.isin(list(OF_THE_CONTROLS))]  # which are tried on the whole world alone
    both = later.merge(earlier, on="claim", suffixes=("", "_earlier"))
    assert len(both) == len(later) > 0 and both.rule.equals(both.rule_earlier)
    assert all(f"it was {row.verdict_earlier} at `{row.preset_earlier}`" in row.history for row in both.itertuples())


def test_the_pages_state_each_city_studys_size_as_it_was():
    for name, text in read_papers()[0].scales.items():
        found, config = Findings(ROOT / "reports" / name), get_config(name.partition("/")[2])
        assert f"{dict(zip((4, 6), ('four', 'six')))[config.layers]} blocks of width {config.width}" in text
        if "cities" in found:
            new = found["cities"].region == "Atlantis"
            assert text.startswith(f"{(~new).sum():,} cities")
            assert "island" not in text or f"an island of {new.sum()} " in text


def test_every_row_of_the_ledger_is_on_a_papers_page_with_the_same_verdict():
    shown = set()
    for section in (section for paper in read_papers() for section in paper.sections):
        rows = Findings(section.study)["verdicts"].set_index("claim").loc[list(section.sentences)]
        shown |= set(zip(rows.study, rows.index, rows.preset, rows.verdict))
    ledger = read_table(ROOT / "reports/claims.csv")
    assert shown == set(zip(ledger.study, ledger.claim, ledger.preset, ledger.verdict))


def test_results_stored_in_format_1_open_and_keep_every_row(tmp_path):
    reports = shutil.copytree(ROOT / "tests/data/results-format-1", tmp_path / "reports")
    before, found = read_table(reports / "claims.csv"), Findings(reports / "boolean/laptop")
    assert len(found["z2"]) and "0.106 ✓" in found.verdicts("error-falls-with-tasks").data
    publish(reports)
    after = read_table(reports / "claims.csv")[list(before)]
    assert after.set_index("claim").sort_index().equals(before.set_index("claim").sort_index())
    assert after.published.isna().is_monotonic_increasing  # our own hypotheses come last
    assert "error-falls-with-tasks" in (reports / "boolean/laptop/README.md").read_text("utf-8")


@pytest.mark.parametrize("preset", ["laptop", "demo"])
def test_a_shipped_model_holds_the_map_that_it_says(preset):
    run = load(preset)
    assert len(run.tasks) == 7 and run.record["command"] == f"worldreps run --preset {preset} --tasks all --seed 0"
    assert probe(run.representations(), run.probed.xy).r2 == pytest.approx(run.metrics["probe_r2"], abs=1e-3)
    assert run.metrics["probe_r2"] > 0.95 and probe(run.representations(0), run.probed.xy).r2 < 0.1
    assert all(run.decoded(step).shape == (len(run.probed), 2) for step in run.curves.step)


@pytest.mark.parametrize("preset", ["faithful", "whole"])
@pytest.mark.parametrize("seed", [0, 1, 2])
def test_a_slow_parent_is_copied_and_never_trained(preset, seed, monkeypatch, patchable):
    job, name = plan(preset, seed=seed), f"{preset}-{seed}" if seed else preset
    assert plan_finetuning(job, "angle").name == plan_finetuning(load(name), "angle").name
    monkeypatch.setattr("worldreps.experiment.Experiment", None)
    run = pretrain(job)
    assert run.folder.name == job.name == load(name).folder.name and run.folder != load(name).folder
    assert probe(run.representations(), run.probed.xy).r2 == pytest.approx(run.metrics["probe_r2"], abs=1e-3)
    stored, untrained = load_file(at_step(run.folder, "weights", 0)), job.start().state_dict()
    assert all(np.allclose(stored[key], weight, atol=1e-6) for key, weight in untrained.items())
    test = job.tests[0]
    assert test.score(ask(run.model(), run.tokenizer, test)) == pytest.approx(run.metrics["scores"]["distance"], 0.1)


def test_a_shipped_fine_tunes_island_is_placed_where_its_curves_and_the_committed_table_have_it():
    run, saved = load("faithful-distance"), Findings("atlantis")["placement"].query("tasks == 'distance' and seed == 0")
    placed = placement_rows(run)
    assert placed.error.item() == pytest.approx(run.curves.new_error.iloc[-1], rel=1e-3)
    assert np.allclose(placed, saved[placed.columns], rtol=1e-3, atol=1)  # a grid unit


def test_forcing_a_shipped_parent_makes_way_for_training_it():
    assert is_shipped((job := plan("faithful")).folder())  # or it would train for an hour
    folder = pretrain(job).folder
    start_afresh(folder)
    assert not is_shipped(folder) and not is_complete(folder)


def test_the_shipped_models_are_under_35_mb():
    assert 1e6 < sum(path.stat().st_size for path in (ROOT / "models").rglob("*") if path.is_file()) < 35e6


def test_a_runs_report_keeps_names_as_text_and_gives_every_region_a_colour(tmp_path):
    regions = [
        "北海道",
        "القاهرة",
        "<b>A region whose name is very much longer than any legend</b>",
        *map(str, range(17)),
    ]
    world = real_world(60)
    world = replace(world, entities=world.cities.assign(region=3 * regions, name=[f"עיר {n}" for n in range(60)]))
    run = pretrain(plan("smoke", "angle", settings="steps=2 checkpoints=1", world=world), progress=False)
    page = write_report(run).read_text("utf-8")
    legend = {unescape(name): colour for colour, name in re.findall(r'background: (#\w+)"></i><bdi>(.*?)</bdi>', page)}
    assert set(legend) == set(regions) and len(set(legend.values())) == 20 and "<b>A region" not in page
    assert " · ".join(f"<bdi>{name}</bdi>" for name in run.examples.cities[0].split(" · ")) in page


@pytest.mark.full
def test_a_runs_report_fits_a_phone(chromium, tmp_path):
    tab = chromium.new_page(viewport={"width": 360, "height": 700}, offline=True)
    tab.goto(write_report(load("laptop"), tmp_path).as_uri())
    assert tab.evaluate("document.documentElement.scrollWidth") <= 360
    assert tab.evaluate("Math.min(...[...document.images].map(image => image.width))") > 300
