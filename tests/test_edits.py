"""Real edits to a copy of the package: each gets runs of its own, and a change of text alone gets none."""

import ast
import json
import os
import shutil
import sys

import pytest
from processes import ROOT, call, finish, start

from worldreps._plumbing.text_tables import read_table
from worldreps._runs.rehearsals import PARTS, rehearse

MODEL, LOSS, OPTIMISERS = "model/_decoder", "training/_loss", "training/_optimizers"
SILU, RELU = "F.silu(self.gate", "F.relu(self.gate"
WEIGHTED, EQUAL = "weights = batch.weights[:, 1:]\n", "weights = (batch.weights[:, 1:] > 0).float()\n"
PRELUDE = """
from worldreps.job import plan
from worldreps.pretraining import pretrain
job = plan("smoke", "angle", settings="steps=4 checkpoints=1 test_rows=4")
"""


class Copy:
    """The package in a folder of its own, where it can be edited and run."""

    def __init__(self, folder):
        self.folder, self.originals = folder, {}
        for name in "worldreps", "data", "models", "nbs/experiments", "nbs/figures":
            shutil.copytree(ROOT / name, folder / name)
        self.options = {"cwd": folder, "env": os.environ | {"PYTHONPATH": str(folder), "PYTHONDONTWRITEBYTECODE": "1"}}

    def edit(self, module, old, new):
        path = self.folder / f"worldreps/{module}.py"
        text = path.read_text("utf-8")
        assert old in text
        self.originals.setdefault(path, text)
        path.write_text(text.replace(old, new), "utf-8")

    def undo(self):
        while self.originals:
            path, text = self.originals.popitem()
            path.write_text(text, "utf-8")

    def python(self, code):
        return call(sys.executable, "-c", code, **self.options).strip()

    def command(self, *words):
        return finish(start(sys.executable, "-c", "from worldreps._cli import main; main()", *words, **self.options))


@pytest.fixture
def copy(tmp_path, coarse):
    return Copy(tmp_path / "copy")


@pytest.mark.parametrize("part", PARTS)
def test_this_checkout_computes_what_the_release_did(part):
    """If not, no stored run is found by its name. The margin is for other processors."""
    assert rehearse(part) == pytest.approx(PARTS[part][1], abs=1e-8)


@pytest.mark.full
def test_an_edited_model_gets_its_own_run_and_cannot_misread_the_old_weights(copy):
    def train():
        return copy.python(PRELUDE + "run = pretrain(job); run.model(); print(run.folder.name, run.metrics['seconds'])")

    def refusal(*words):
        status, _, err = copy.command(*words)
        assert status == 2 and "Traceback" not in err, err
        return err

    baseline = train()
    copy.edit(MODEL, SILU, RELU)
    edited = train()
    names = [line.split()[0] for line in (baseline, edited)]
    assert "edited" not in baseline and "-edited-model-" in edited
    assert "trained with the released model" in refusal("export", "laptop", "out")
    assert "computes other logits than Qwen2" in refusal("export", names[1], "out")
    assert not (copy.folder / "out").exists()
    listed = copy.command("runs")[1]
    assert " released " in listed and " edited-model-" in listed

    copy.undo()
    assert train() == baseline and "trained with an edited model" in refusal("export", names[1], "out")
    copy.edit(MODEL, SILU, RELU)
    assert train() == edited


EDITS = {
    "model": [(MODEL, "nn.RMSNorm(", "nn.LayerNorm("), (MODEL, "EPSILON = 1e-6", "EPSILON = 2e-6")],
    "loss": [(LOSS, WEIGHTED, EQUAL), (LOSS, 'reduction="none")', 'reduction="none", label_smoothing=1e-4)')],
    "batches": [("_runs/batches", "0.7 * config.steps", "0.8 * config.steps")],
    "optimiser": [(OPTIMISERS, "step % 10 == 0", "step % 20 == 0"), (OPTIMISERS, '"beta1": 0.9', '"beta1": 0.8')],
    "loop": [("training/_loop", "] * share", "] * share * (1 + (step > 5000))")],
    "training": [(MODEL, "std=sd,", "std=sd / 2,"), ("analysis/_probes", "len(x)), 5)", "len(x)), 4)")],
}


@pytest.mark.full
def test_each_kind_of_edit_is_named_and_a_reloaded_module_is_noticed(copy):
    """One process, as in a notebook with autoreload."""
    script = f"""
import importlib, pathlib, sys
from worldreps._runs import behaviour
from worldreps.job import plan
parts = plan("smoke", "angle").spec.parts
for kind, edits in {EDITS!r}.items():
    for module, old, new in edits:
        path = pathlib.Path(f"worldreps/{{module}}.py")
        text = path.read_text("utf-8")
        assert old in text, old
        path.write_text(text.replace(old, new), "utf-8")
        for name in ("analysis._probes analysis model training._loss training._fast training._optimizers training "
                     "_runs.trainer _runs.batches pretraining finetuning _runs.rehearsals").split():
            importlib.reload(importlib.import_module("worldreps." + name))
        print(kind, behaviour.label_of(behaviour.edits_to(parts)))
        path.write_text(text, "utf-8")
"""
    found = [line.split() for line in copy.python(script).splitlines()]
    assert len({label for _, label in found}) == sum(map(len, EDITS.values()))
    assert [label.split("-")[1] for _, label in found] == [kind for kind, _ in found]


@pytest.mark.full
def test_a_companion_worlds_edit_renames_its_runs_alone(copy):
    copy.edit("evidence/networks", "self.kept * state + self.alpha * new", "self.kept * state + new")
    names = "from worldreps.evidence.runs import train; print(job.name, train('smoke').folder.name)"
    cities, evidence = copy.python(PRELUDE + names).split()
    assert "edited" not in cities and "-edited-model-" in evidence


@pytest.mark.full
def test_comments_layout_and_a_moved_module_change_no_name(copy):
    code = PRELUDE + "from worldreps.pretrained import load; load().model(); print(job.name)"
    before = copy.python(code)
    package = copy.folder / "worldreps"
    (package / "training/_optimizers.py").rename(package / "training/_descent.py")
    for path in package.rglob("*.py"):
        text = path.read_text("utf-8").replace("._optimizers ", "._descent ")
        path.write_text(f"# A comment.\n{ast.unparse(ast.parse(text))}\n", "utf-8")
    assert copy.python(code) == before and "edited" not in before


@pytest.mark.full
@pytest.mark.parametrize("edit", EDITS["loss"])
def test_an_edited_loss_is_the_one_that_trains(copy, edit):
    copy.edit(*edit)
    assert copy.python(PRELUDE + "print(pretrain(job).record['attempts'][0]['path'])") == "plain"


@pytest.mark.full
def test_a_sweep_of_edited_or_broken_code_leaves_the_saved_results_alone(copy):
    def saved():
        return {path: path.read_bytes() for path in reports.rglob("*") if path.is_file() and "smoke" not in str(path)}

    reports = shutil.copytree(ROOT / "reports", copy.folder / "reports")
    before, words = saved(), ["sweep", "pretraining-faithful", "--preset", "smoke", "--seeds", "0"]
    copy.edit(MODEL, SILU, RELU)
    status, _, err = copy.command(*words)
    assert status == 0, err
    (folder,) = reports.glob("pretraining-faithful/smoke-edited-model-*")
    about = json.loads((folder / "about.json").read_text())
    assert about["code"] in folder.name and about["code"] in (folder / "README.md").read_text("utf-8")
    assert read_table(folder / "verdicts.csv").claim.str.contains(about["code"]).all() and saved() == before

    copy.undo()
    copy.edit(OPTIMISERS, "optimizers.append(", "optimizers.no_such_method(")
    status, _, err = copy.command(*words, "--set", "steps=2")
    assert status == 1 and "no_such_method" in err and saved() == before
