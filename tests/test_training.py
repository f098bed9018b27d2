"""The loop and the store, in one process. test_processes.py kills real ones."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from processes import ROOT

from worldreps._runs import folders as _store
from worldreps.config import BaseRecipe
from worldreps.errors import InputError, TrainingDiverged
from worldreps.job import plan
from worldreps.pretraining import Experiment, ask, pretrain
from worldreps.store import Run
from worldreps.task import TASKS
from worldreps.training import Stepper, choose_device
from worldreps.training._fast import for_gpu
from worldreps.training._loss import plain_loss
from worldreps.world import Plane

QUICK = {"steps": 24, "checkpoints": 3, "test_rows": 4}


def quick(tasks="angle,inside", seed=0, **settings):
    return plan("smoke", tasks, seed, QUICK | settings)


def arrays(folder):
    """Every saved weight and representation, as bytes."""
    return {path.relative_to(folder): path.read_bytes() for path in folder.glob("*/*.safetensors")}


def interrupt(job, runs, at, force=False, train=pretrain):
    def stop(step, model, measures):
        if step == at:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(job, runs, force, callbacks=stop)


@pytest.mark.parametrize(
    ("settings", "at"),
    [
        ({}, 0),
        ({}, 8),
        ({}, 24),
        ({"optimizer": "adamw", "compile": False, "text": "city"}, 16),
        ({"optimizer": "muon", "batch": 300}, 24),
    ],
)
def test_a_resumed_run_ends_bit_for_bit_where_an_uninterrupted_one_does(tmp_path, monkeypatch, patchable, settings, at):
    job = quick(**settings)
    whole = pretrain(job, tmp_path / "whole")
    interrupt(job, tmp_path / "cut", at)
    with pytest.raises(InputError, match="not a finished run"):  # the authors once analysed an unfinished checkpoint
        Run(job.folder(tmp_path / "cut"))

    taken, step = [], Stepper.__call__
    monkeypatch.setattr(Stepper, "__call__", lambda self, n, batch: taken.append(n) or step(self, n, batch))
    resumed = pretrain(job, tmp_path / "cut")
    assert taken == list(range(max(at - 8, 0), 24))
    assert len(arrays(whole.folder)) == 8 and arrays(resumed.folder) == arrays(whole.folder)
    timings = ["seconds", "cpu_seconds"]
    assert resumed.curves.drop(columns=timings).equals(whole.curves.drop(columns=timings))


def test_no_two_compared_models_start_alike():
    jobs = [quick("angle"), quick("angle", seed=1), quick("area"), quick("angle,area"), quick("area,angle")]
    starts = [Experiment(job).model.head.weight[0, 0].item() for job in jobs]
    assert len(set(starts)) == 4 and starts[3] == starts[4]
    assert len({job.world.fingerprint() for job in jobs}) == 1


def old_settings(study):
    """What the changelog says that a preset was."""
    return re.search(rf"{study}: `--set (.*?)`", (ROOT / "CHANGELOG.md").read_text("utf-8"))[1]


def test_runs_of_the_released_commit_keep_their_names():
    from worldreps.evidence.runs import EvidenceJob
    from worldreps.finetuning import plan_finetuning
    from worldreps.integers.world import INTEGERS
    from worldreps.symbolic import runs

    symbolic = runs.plan(INTEGERS, "laptop", "add", 0, old_settings("integers"))
    jobs = [plan("laptop"), plan("demo", "angle", 1), plan_finetuning(plan("laptop"), "distance")]
    jobs += [EvidenceJob.plan(settings=old_settings("evidence")), symbolic, runs.plan_lessons(symbolic, "successor")]
    assert [job.name for job in jobs] == [
        "laptop-all-seed0-cd765de8a0",
        "demo-angle-seed1-eaa4c6431a",
        "laptop-finetune-distance-seed0-059e6ce27a",
        "laptop-evidence-leaky-D2-N24-seed0-1918a549e3",
        "laptop-integers-add-seed0-ca84d429af",
        "laptop-integers-add-taught-seed0-cba3be5500",
    ]


def test_a_runs_name_follows_all_that_decides_it():
    job = quick("distance")
    moved = Plane(job.world.cities.assign(x=job.world.cities.x + (job.world.ids == job.world.ids[0])))
    doubled = replace(TASKS["distance"], rule=lambda points: 2 * TASKS["distance"].rule(points))
    others = [replace(job, world=moved), replace(job, tasks=(doubled,)), replace(job, seed=1)]
    others += [quick("distance", **change) for change in ({"lr": 1}, {"precision": "bfloat16"}, {"world_seed": 1})]
    assert len({other.name[-10:] for other in [job, *others]}) == 7


def test_a_finished_run_is_reused(monkeypatch, patchable):
    job = quick()
    first = pretrain(job, progress=False)
    with monkeypatch.context() as patch:
        patch.setattr("worldreps.experiment.Experiment", None)
        assert pretrain(job).metrics == first.metrics
    again = pretrain(job, force=True)
    assert again.metrics["seconds"] != first.metrics["seconds"] and again.metrics["scores"] == first.metrics["scores"]


def test_a_forced_run_keeps_the_old_one_until_it_has_finished(tmp_path, monkeypatch):
    first = pretrain(quick(), tmp_path)
    previous = Path(f"{first.folder}.previous")
    for at in (16, 8):
        interrupt(quick(), tmp_path, at, force=True)
        assert Run(previous).metrics == first.metrics and len(list(first.folder.glob("weights/*"))) == at // 8
    assert len(pretrain(quick(), tmp_path).record["attempts"]) == 2 and not previous.exists()


@pytest.mark.parametrize("name", ["resume.safetensors", "weights/00000008.safetensors"])
def test_a_damaged_checkpoint_is_named(tmp_path, monkeypatch, name):
    interrupt(quick(), tmp_path, 16)
    (quick().folder(tmp_path) / name).write_bytes(b"half")
    with pytest.raises(InputError, match=f"{name} is damaged"):
        pretrain(quick(), tmp_path)


def test_resuming_with_other_libraries_is_said_aloud(tmp_path, monkeypatch, capsys):
    interrupt(quick(), tmp_path, 16)
    monkeypatch.setattr(_store, "version", lambda name: "0.1")
    assert len(pretrain(quick(), tmp_path).record["attempts"]) == 2
    assert "It began with other versions" in capsys.readouterr().err


@pytest.mark.parametrize("compiled", [True, False])
def test_a_loss_that_turns_nan_stops_the_run(compiled):
    job = quick(lr=1e12, compile=compiled)
    with pytest.raises(TrainingDiverged, match="NaN or infinite by step 8"):
        pretrain(job)
    assert not _store.is_complete(job.folder())


def test_an_untrained_model_scores_badly(smoke_run):
    """The authors' scorer once gave it no error at all."""
    untrained, baselines = smoke_run.curves.iloc[0], smoke_run.metrics["baselines"]
    for task in TASKS.values():
        assert untrained[task.name] < 0.6 if task.labels else untrained[task.name] > baselines[task.name] > 0


def test_the_stored_run_is_the_one_that_was_measured(smoke_run):
    job, fresh = plan("smoke"), Experiment(plan("smoke"))
    assert smoke_run.curves.step.tolist() == [0, 20, 40]
    assert torch.equal(smoke_run.model(0).head.weight, fresh.model.head.weight.cpu())
    assert smoke_run.world.cities.equals(job.world.cities) and smoke_run.tokenizer == job.tokenizer
    model = smoke_run.model()
    scores = {q.task.name: q.task.score(ask(model, smoke_run.tokenizer, q), q.answers) for q in job.tests}
    assert scores == smoke_run.metrics["scores"]
    assert np.array_equal(smoke_run.representations(), smoke_run.representations(40))
    with pytest.raises(InputError, match="no checkpoint at step 7"):
        smoke_run.model(7)


def test_a_newer_format_and_a_damaged_run_are_refused(smoke_run, tmp_path):
    copy = shutil.copytree(smoke_run.folder, tmp_path / "copy")
    (copy / "weights/00000040.safetensors").write_bytes(b"half")
    with pytest.raises(InputError, match="damaged"):
        Run(copy).model()
    (copy / "run.json").write_text(json.dumps(smoke_run.record | {"format": 99}))
    with pytest.raises(InputError, match="Upgrade worldreps"):
        Run(copy)
    (copy / "run.json").write_text("{")
    with pytest.raises(InputError, match="damaged"):
        Run(copy)


def test_the_paper_preset_runs_and_probes_no_id_with_a_leading_zero():
    run = pretrain(plan("paper", "compass", settings="cities=100 steps=2 batch=8 test_rows=4"))
    assert len(run.representations()) == (run.world.ids >= 1000).sum() < 100


@pytest.mark.filterwarnings("ignore:This processor only emulates")
@pytest.mark.parametrize("compiled", [True, False])
def test_bfloat16_is_close_to_float32_and_recorded(compiled):
    low, full = (pretrain(quick(precision=p, compile=compiled, steps=6)) for p in ("bfloat16", "float32"))
    assert 0 < abs(low.metrics["final_loss"] - full.metrics["final_loss"]) < 0.05
    assert low.metrics["precision"] == low.config.precision == "bfloat16"


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX2" or not shutil.which("cc"), reason="no int16")
@pytest.mark.parametrize(("compiled", "precision"), [(True, "int16"), (False, "float32")])
def test_auto_on_avx2_is_int16_in_the_c_code_alone_and_is_recorded(compiled, precision):
    low, full = (pretrain(quick(precision=p, compile=compiled, steps=6)) for p in ("auto", "float32"))
    assert low.metrics["precision"] == precision and full.metrics["precision"] == "float32"
    assert 0 < abs(low.metrics["final_loss"] - full.metrics["final_loss"]) < 0.005 or not compiled


@pytest.mark.parametrize("steps", [1, 2])
def test_fewer_steps_than_checkpoints(steps):
    assert pretrain(quick(steps=steps)).curves.step.tolist() == list(range(steps + 1))


def test_the_gpu_loss_is_one_graph_that_never_recompiles():
    """What CUDA graphs need, checked on the CPU."""
    experiment, graphs = Experiment(quick("all", device="cpu", batch=2048, layers=1)), []
    compiled = torch.compile(
        plain_loss, fullgraph=True, dynamic=False, backend=lambda graph, _: graphs.append(graph) or graph
    )
    stepper = Stepper(experiment.model, compiled, experiment.job.config)
    for step, batch in zip(range(3), experiment.batches(0)):  # across two chunks of rows
        expected = experiment.loss(experiment.model, batch)
        assert abs(stepper(step, batch) - expected) < 1e-4
    assert len(graphs) == 1


def test_a_replayed_step_is_the_ordinary_one(tmp_path, monkeypatch, patchable):
    """All of a CUDA graph's step but the recording: it has only the batch and the rates that it was first given."""
    job = quick(optimizer="adamw", tree=False, embedding_lr=3)
    ordinary, recorded = pretrain(job, tmp_path / "ordinary"), []
    monkeypatch.setattr("worldreps.training._graphs._Recorder", lambda step: recorded.append(step) or step)
    monkeypatch.setattr("worldreps.training._fast._can_compile", lambda device: False)
    monkeypatch.setattr("worldreps.job.choose_loss", lambda *given: for_gpu(plain_loss, job.config, "cpu"))
    interrupt(job, tmp_path / "replayed", 16)
    replayed = pretrain(job, tmp_path / "replayed")
    assert len(recorded) == 2 and replayed.record["attempts"][-1]["path"] == "plain, in a cuda graph"
    assert torch.allclose(replayed.model().embedding.weight, ordinary.model().embedding.weight, atol=1e-4)


def test_a_card_that_pytorch_cannot_run_is_not_taken(monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("torch.ones", Mock(side_effect=RuntimeError("no kernel image is available")))
    assert choose_device(BaseRecipe()).type == "cpu"
    with pytest.raises(InputError, match="no GPU here that it can use"):
        choose_device(BaseRecipe(device="cuda"))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
@pytest.mark.parametrize(("precision", "optimizer"), [("float32", "soap"), ("bfloat16", "adamw")])
@pytest.mark.parametrize("compiled", [True, False])
def test_a_gpu_trains_and_resumes_as_the_cpu_does(tmp_path, monkeypatch, precision, optimizer, compiled):
    job = quick(device="cuda", precision=precision, compile=compiled, optimizer=optimizer)
    interrupt(job, tmp_path / "gpu", 16)
    gpu, cpu = pretrain(job, tmp_path / "gpu"), pretrain(quick(optimizer=optimizer), tmp_path / "cpu")
    assert gpu.record["attempts"][-1]["device"] == "cuda"
    assert np.allclose(gpu.curves.test_loss, cpu.curves.test_loss, atol=0.05)
