"""One class of study: grids over fine-tuning, variations of the papers' studies, and callbacks on any run."""

import shutil

import nbformat
import numpy as np
import pytest
import torch
from nbclient import NotebookClient
from processes import ROOT, run_cells
from test_training import arrays, interrupt, quick

from worldreps._plumbing.launch import find_notebook
from worldreps._runs.folders import is_complete
from worldreps.analysis import probe
from worldreps.errors import InputError, OutOfTime, RunFailed
from worldreps.experiment import carry_out
from worldreps.findings import Findings
from worldreps.pretraining import pretrain
from worldreps.store import Run, list_runs
from worldreps.study import Study, plan_sweep, sweep
from worldreps.world import from_triples


@pytest.fixture
def in_process(monkeypatch, tmp_path):
    """A sweep trains and draws here, with no workers or kernels."""

    def train(steps, *how):
        return [step.folder for step in steps if not carry_out(step.job, step.folder.parent, progress=False)]

    def draw(notebook, parameters, *where):
        return run_cells(find_notebook(f"figures/{notebook}"), parameters) or []

    monkeypatch.setattr("worldreps._studies.sweeping.run_steps", train)
    monkeypatch.setattr("worldreps._studies.sweeping.draw", draw)
    monkeypatch.chdir(tmp_path)


def test_a_grid_over_the_fine_tuning_rate_shares_its_parent_and_has_a_row_for_each_rate(in_process, tmp_path):
    rates = {"finetune.lr": [1e-5, 1 / 300]}
    sweep(Study("t", ["angle,compass"], "steps=4", seeds=[0, 1], teach=["angle"], vary=rates), "smoke")
    found = Findings("reports/t/smoke")
    slow, fast = (found.at({"finetune.lr": rate}).of("transfer", 1) for rate in rates["finetune.lr"])
    assert slow.task.tolist() == ["angle", "compass"] and slow.lost.tolist() == fast.lost.tolist()
    assert list_runs().kind.value_counts().to_dict() == {"cities fine-tune": 4, "cities": 2}
    assert [path.name for path in found.folder.glob("*.png")] == ["overview.png"]


def test_a_built_in_study_can_be_varied_and_leaves_its_own_results_alone(in_process, tmp_path):
    shutil.copytree(ROOT / "reports/pretraining-faithful", tmp_path / "reports/pretraining-faithful")
    before = {path: path.read_bytes() for path in tmp_path.glob("reports/**/*.*")}
    verdicts = sweep("pretraining-faithful", "smoke", 0, "steps=4", vary={"width": ["8", "16"]})
    assert verdicts.claim.tolist() == ["seven-task-map width=8", "seven-task-map width=16"]
    assert verdicts.measured.nunique() == 2 and all(path.read_bytes() == old for path, old in before.items())
    (folder,) = tmp_path.glob("reports/pretraining-faithful/smoke-seeds-0-set-*")
    assert "--vary width=8,16" in Findings(folder).signature and (folder / "overview.png").exists()


def test_a_study_whose_design_changed_keeps_nothing_of_the_old_one(in_process, tmp_path):
    sweep(Study("t", ["angle,compass"], "steps=2", teach=["angle"], vary={"lr": [0.01]}), "smoke", 0)
    (tmp_path / "reports/t/smoke-seeds-0/notes.csv").write_text("mine")
    models = sweep(Study("t", ["area"], "steps=2", vary={"width": [8]}), "smoke", 0)
    found = Findings("reports/t/smoke-seeds-0")
    assert models.tasks.tolist() == ["area"] and "transfer" not in found and "notes" in found


def test_a_study_of_a_world_with_no_coordinates_has_scores_and_no_pictures_of_a_map(in_process):
    world = from_triples([(f"p{n}", "next", f"p{n + 1}") for n in range(60)])
    sweep(Study("t", ["next"], "steps=2", world), "smoke", 0)
    found = Findings("reports/t/smoke-seeds-0")
    assert found["scores"].task.tolist() == ["next"] and not list(found.folder.glob("*.png"))


@pytest.mark.parametrize(
    ("study", "options", "cause"),
    [
        (Study("t", ["angle"]), {"redraw": True}, "Leave out --redraw"),
        (Study("t", ["angle"]), {"vary": {"finetune.lr": [1, 2]}}, "has no fine-tuning"),
        ("evidence", {"model": torch.nn.GRU}, "chooses its own model"),
        ("pretraining-faithful", {"vary": {"tree": [True, False]}}, "the very same runs"),
    ],
)
def test_an_impossible_sweep_is_refused_before_it_writes_anything(study, options, cause, tmp_path):
    with pytest.raises(InputError, match=cause):
        sweep(study, "smoke", 0, reports=tmp_path / "reports", **options)
    assert not list(tmp_path.iterdir())


def test_a_variation_of_a_built_in_study_is_told_by_its_design_and_not_by_its_name():
    same_name = plan_sweep(Study("atlantis", ["angle"], preset="faithful"))
    assert (
        same_name.folder.name.startswith("faithful-set-")
        and plan_sweep("pretraining-faithful").folder.name == "faithful"
    )


def test_a_callback_cannot_change_a_run_and_sees_every_checkpoint_even_after_a_stop(tmp_path):
    def meddle(step, model, measures):
        norm, _ = model.head.weight.norm(), torch.rand(3)
        model.head.weight.data.zero_()
        return {"norm": norm, "doubled": 2 * measures["probe_r2"]}

    plain = pretrain(quick(), tmp_path / "plain")
    interrupt(quick(), tmp_path / "watched", 16)
    watched = pretrain(quick(), tmp_path / "watched", callbacks=[meddle])
    assert arrays(watched.folder) == arrays(plain.folder) and np.allclose(
        watched.curves.doubled, 2 * plain.curves.probe_r2
    )
    assert np.allclose(watched.curves.norm, [plain.model(step).head.weight.norm().item() for step in plain.curves.step])


def test_a_run_with_a_time_limit_gets_one_checkpoint_further_each_time(tmp_path):
    for saved in 2, 3:
        with pytest.raises(OutOfTime):
            pretrain(quick(), tmp_path, minutes=1e-9)
        assert len(list(quick().folder(tmp_path).glob("weights/*"))) == saved
    assert arrays(pretrain(quick(), tmp_path, minutes=1e-9).folder) == arrays(pretrain(quick()).folder)


def test_a_process_that_has_lost_its_lock_writes_nothing_more(tmp_path):
    def usurp(step, model, measures):
        if step == 8:
            (holder,) = tmp_path.glob(".locks/*.trainer.holder")
            holder.write_text("another-machine 0")

    with pytest.raises(RunFailed, match="taken over"):
        pretrain(quick(), tmp_path, callbacks=usurp)
    folder = quick().folder(tmp_path)
    assert (
        len(list(folder.glob("weights/*"))) == 1 and not is_complete(folder) and any(tmp_path.glob(".locks/*.holder"))
    )


def test_a_run_that_an_earlier_probe_measured_is_measured_again_and_its_files_stay():
    run = Run(ROOT / "tests/data/run-format-1")
    before = {path: path.read_bytes() for path in run.folder.rglob("*.*")}
    first, last = (probe(run.representations(step), run.probed.xy) for step in (0, None))
    assert (
        run.curves.probe_r2.tolist()
        == [run.metrics["probe_r2_untrained"], run.metrics["probe_r2"]]
        == pytest.approx([first.r2, last.r2], abs=1e-12)
    )
    assert np.allclose(run.decoded(), last.predictions) and abs(last.r2 - run.saved_metrics["probe_r2"]) > 1e-6
    assert {path: path.read_bytes() for path in run.folder.rglob("*.*")} == before


@pytest.mark.full
def test_training_draws_in_a_notebook_and_replaces_its_picture(tmp_path):
    notebook = nbformat.read(ROOT / "nbs/guide/watching.ipynb", 4)
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    (cell,) = (cell for cell in notebook.cells if "def embedding_size" in cell.source)
    assert sum("image/png" in output.get("data", ()) for output in cell.outputs) == 1
