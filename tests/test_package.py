"""What is shipped: the export check, the wheel, old runs, the benchmarks and the demo."""

import json
import os
import resource
import shutil
import sys
import sysconfig
import venv

import numpy as np
import pandas as pd
import pytest
from check_notebooks import differences
from processes import BIN, ROOT, call

from worldreps.analysis import representations
from worldreps.store import Run
from worldreps.task import TASKS

COMMAND = BIN / "worldreps"


def test_a_run_stored_in_format_1_opens_whole():
    run = Run(ROOT / "tests/data/run-format-1")
    assert run.record["format"] == 1 and run.curves.step.tolist() == [0, 5] and len(run.examples) == 3
    assert len(run.world) == 20 and run.decoded().shape == (20, 2)
    prompts = run.tokenizer.prompts(run.world, TASKS["angle"], np.arange(20)[:, None], complete=False)
    for step in (0, 5):
        again = representations(run.model(step), prompts, run.config.probe_layer)
        assert np.allclose(again, run.representations(step), atol=1e-5)


def test_help_imports_nothing_heavy():
    code = "import sys, worldreps._cli; print(*{'torch', 'numpy', 'pandas', 'papermill'} & sys.modules.keys())"
    assert call(sys.executable, "-c", code).strip() == ""


def test_notebooks_hold_no_widget_state_and_those_that_papermill_runs_keep_their_parameters():
    notebooks = {path: json.loads(path.read_text("utf-8")) for path in ROOT.glob("nbs/**/*.ipynb")}
    assert not any("widgets" in notebook["metadata"] for notebook in notebooks.values())
    run = [notebook for path, notebook in notebooks.items() if path.parent.name in ("experiments", "figures")]
    assert {sum(cell["metadata"].get("tags") == ["parameters"] for cell in each["cells"]) for each in run} == {1}


@pytest.mark.full
def test_the_export_check_notices_an_edited_and_a_stray_module(tmp_path):
    for name in ("nbs", "worldreps", "settings.ini", "pyproject.toml"):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, tmp_path / name)
    (tmp_path / "worldreps/stray.py").touch()
    with (tmp_path / "worldreps/task.py").open("a") as module:
        module.write("edited = True\n")
    assert differences(tmp_path) == ["worldreps/stray.py", "worldreps/task.py"]


@pytest.mark.full
def test_the_wheel_runs_outside_the_checkout_with_no_compiler_and_no_development_tools(tmp_path):
    """A new environment holds the wheel, and borrows this one's libraries with the development tools blocked."""
    call(sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT)
    venv.create(tmp_path / "env")
    python = tmp_path / "env/bin/python"
    call(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "--no-index", *tmp_path.glob("*.whl"))
    (site,) = tmp_path.glob("env/lib/*/site-packages")
    block = "import sys; sys.modules.update(dict.fromkeys(['nbdev', 'fastcore', 'transformers', 'shapely']))"
    (site / "borrowed.pth").write_text(f"{sysconfig.get_path('purelib')}\n{block}\n")
    code = "from worldreps import _launch, pretrained; print(_launch.find_notebook('figures/fig3'), pretrained.load())"
    notebook, model = call(python, "-c", code, cwd=tmp_path).split(" Run(")
    assert notebook.startswith(str(site)) and os.path.exists(notebook) and "probe R²" in model
    bare = os.environ | {"PATH": str(python.parent), "CC": ""}
    call(python.with_name("worldreps"), "run", "--preset", "smoke", "--set", "device=cpu", cwd=tmp_path, env=bare)
    (folder,) = tmp_path.glob("runs/smoke-*")
    assert Run(folder).record["attempts"][0]["path"] == "tree" and (folder / "report.html").exists()


@pytest.mark.full
def test_the_speed_benchmark_writes_its_tables(tmp_path):
    page = call(COMMAND, "bench", "--preset", "smoke", "--set", "compile=false", "--reports", tmp_path)
    race = pd.read_csv(tmp_path / "speed.csv")
    assert race.groupby("contender").size()[["worldreps", "transformers, padded"]].tolist() == [7, 7]
    assert page.strip() == (tmp_path / "speed.md").read_text("utf-8").strip() and "| 1.00 (1.00 to 1.00) |" in page


@pytest.mark.full
def test_the_recipe_benchmark_writes_its_tables(tmp_path):
    page = call(COMMAND, "bench", "--recipe", "--preset", "smoke", "--reports", tmp_path)
    table = pd.read_csv(tmp_path / "recipe.csv")
    assert set(table.part) == {"race", "recipe", "ablation", "demo"} and table.probe_r2.notna().all()
    assert "did not reach a map" in page


@pytest.mark.full
def test_the_demo_finds_the_map(tmp_path):
    every_core = {name: value for name, value in os.environ.items() if name != "OMP_NUM_THREADS"}
    call(COMMAND, "run", "--set", "device=cpu", "--out", tmp_path, env=every_core)
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert metrics["probe_r2"] >= 0.95 and metrics["probe_r2_untrained"] < 0.1
    for name, score in metrics["scores"].items():
        assert score > 0.85 if TASKS[name].labels else score < metrics["baselines"][name] / 3
    largest_child = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    assert largest_child * (1 if sys.platform == "darwin" else 1024) < 2e9
