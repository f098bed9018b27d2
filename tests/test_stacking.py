"""Fine-tunes that are trained as one model, and the command for one GPU, rehearsed on a CPU."""

import sys
import sysconfig
import time
from itertools import combinations

import numpy as np
import pytest
import torch
from processes import BIN, ROOT, call, finish, start
from test_training import arrays

from worldreps._runs.stacking import finetune_together
from worldreps.errors import OutOfTime
from worldreps.findings import Findings
from worldreps.finetuning import finetune, plan_finetuning
from worldreps.job import plan
from worldreps.pretraining import pretrain
from worldreps.store import Run

BARE = """
import sys
hidden = "IPython dask distributed geonamescache ipykernel jinja2 nbformat papermill plotly"
sys.modules.update(dict.fromkeys(hidden.split()))
from worldreps._cli import main
main()
"""
gpu = pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device"))


@pytest.mark.parametrize("device", ["cpu", gpu])
def test_a_stack_equals_its_members_trained_alone(smoke_run, tmp_path, device):
    settings = "steps=4 lr=3e-3 clip=0.5 weight_decay=5 checkpoints=2 test_rows=4 elicitation=0"
    tasks = "distance", "inside", "distance,angle"  # whose rows have different lengths
    jobs = [plan_finetuning(smoke_run, each, settings=f"{settings} device={device}") for each in tasks]
    finetune_together(jobs, smoke_run, tmp_path / "stacked")
    for each, job in zip(tasks, jobs):
        stacked, alone = (
            Run(job.folder(tmp_path / "stacked")),
            finetune(plan_finetuning(smoke_run, each, 0, settings)),
        )
        assert arrays(stacked.folder).keys() == arrays(alone.folder).keys() and set(stacked.curves) == set(alone.curves)
        before, ours, theirs = (
            torch.cat([*map(torch.flatten, run.model().parameters())]) for run in (smoke_run, stacked, alone)
        )
        assert (ours - theirs).norm() < (1e-3 if device == "cpu" else 0.1) * (theirs - before).norm()
        losses = ["train_loss", "test_loss"]
        assert np.allclose(stacked.curves[losses], alone.curves[losses], atol=1e-2, equal_nan=True)
    assert not list(tmp_path.glob("stacked/.stacks/*"))


def test_eight_fine_tunes_make_two_stacks_and_each_is_scored_on_its_own_tests(tmp_path):
    parent = pretrain(plan("smoke", "distance,area", settings="steps=2 checkpoints=1 test_rows=2"), progress=False)
    pairs = list(combinations(["distance", "area", "angle", "compass", "perimeter"], 2))[:8]
    jobs = [plan_finetuning(parent, pair, settings="steps=1 test_rows=2 rows=8") for pair in pairs]
    finetune_together(jobs, parent, tmp_path)
    runs = [Run(job.folder(tmp_path)) for job in jobs]
    assert [run.record["attempts"][-1]["path"][-1] for run in runs] == [*"77777771"]
    for job, run in zip(jobs, runs):
        before = job.measure(job.start(parent.folder).requires_grad_(False))
        assert run.curves.iloc[0][list(before)].to_dict() == pytest.approx(before, rel=1e-4)


def test_a_stack_that_runs_out_of_time_resumes_to_the_same_end(smoke_run, tmp_path):
    jobs = [plan_finetuning(smoke_run, each, settings="steps=3 test_rows=2") for each in ("angle", "compass")]
    finetune_together(jobs, smoke_run, tmp_path / "whole")
    with pytest.raises(OutOfTime):
        finetune_together(jobs, smoke_run, tmp_path / "cut", time.monotonic())
    assert not list(tmp_path.glob("cut/*/complete"))
    finetune_together(jobs, smoke_run, tmp_path / "cut")
    whole, cut = (Run(jobs[1].folder(tmp_path / name)) for name in ("whole", "cut"))
    assert arrays(cut.folder) == arrays(whole.folder) and cut.metrics["final_loss"] == whole.metrics["final_loss"]


@pytest.mark.full
def test_the_gpu_tests_are_found_in_a_checkout_that_is_not_installed():
    # -I and -S hide the checkout, and the file by which an editable install points to it.
    libraries = (
        f"import sys; sys.path.append({sysconfig.get_path('purelib')!r}); import pytest; sys.exit(pytest.main())"
    )
    asked = "--collect-only", "-q", "tests/test_training.py", "tests/test_stacking.py", "-k", "gpu or cuda"
    assert "trained_alone[cuda]" in call(sys.executable, "-I", "-S", "-c", libraries, *asked, cwd=ROOT)


@pytest.mark.full
def test_the_command_needs_no_jupyter_or_dask_and_leaves_what_figures_6_to_8_need(tmp_path, coarse):
    words = [sys.executable, "-c", BARE, "stack", "--preset", "smoke", "--set", "finetune.steps=3"]
    status, _, err = finish(start(*words, "--minutes", "0.001", cwd=tmp_path))
    assert status == 75 and "To resume" in err, err
    call(*words, cwd=tmp_path)
    (folder,) = tmp_path.glob("reports/atlantis-stacked/*")
    assert Findings(folder)["transfer", "pair_transfer"].tasks.nunique() == 28
    call(BIN / "worldreps", "draw", folder.rename(tmp_path / "carried"), "--pdf", cwd=tmp_path)
    assert {path.stem for path in tmp_path.glob("carried/*.pdf")} == {"fig6", "fig7", "fig8"}
