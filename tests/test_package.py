"""What is shipped: the export check, the wheel, old runs, the benchmarks and the demo."""

import json
import os
import shutil
import sys
import tomllib
import venv

import nbformat
import numpy as np
import pandas as pd
import papermill
import pytest
from check_notebooks import differences
from processes import BIN, ROOT, call, finish, start

from worldreps.analysis import representations
from worldreps.job import plan
from worldreps.pretraining import pretrain
from worldreps.store import Run
from worldreps.task import TASKS

COMMAND = BIN / "worldreps"
RUN = sorted(
    path for name in ("experiments", "benchmarks", "figures/[0-9]*") for path in ROOT.glob(f"nbs/{name}/*.ipynb")
)
PEAK = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""  # of one command's processes, and not of those that earlier tests started
TRACED = """
import torch
from worldreps.model import Architecture, Decoder
from worldreps.training._loss import Batch, plain_loss

rows = torch.ones(2, 3)
torch.compile(plain_loss, backend="eager", fullgraph=True)(Decoder(Architecture(layers=1)), Batch(rows.long(), rows))
print(torch.__version__)
"""  # as a GPU would trace it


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


def test_python_m_is_the_command():
    status, _, err = finish(start(sys.executable, "-m", "worldreps", "sample", "angle", "-n", "1", "-n", "2", cwd=ROOT))
    assert status == 2 and err == "Error: -n was given more than once. Give it once.\n"


def test_notebooks_hold_no_widget_state_and_those_that_papermill_runs_keep_their_parameters():
    notebooks = {path: json.loads(path.read_text("utf-8")) for path in ROOT.glob("nbs/**/*.ipynb")}
    assert not [path for path, each in notebooks.items() if "#| exports\n" in each["cells"][-1]["source"]]  # or no site
    assert {len(each["cells"][0]["source"]) for each in notebooks.values()} == {
        3
    }  # the site shows no more of that cell
    assert not any("widgets" in notebook["metadata"] for notebook in notebooks.values())
    assert {
        sum(cell["metadata"].get("tags") == ["parameters"] for cell in notebooks[path]["cells"]) for path in RUN
    } == {1}


@pytest.mark.parametrize("path", RUN, ids=lambda path: path.stem)
def test_plain_papermill_knows_every_parameter(path):
    (cell,) = (cell for cell in nbformat.read(path, 4).cells if "parameters" in cell.metadata.get("tags", ()))
    names = {}
    exec(cell.source, {}, names)
    assert list(papermill.inspect_notebook(path)) == list(names)


@pytest.mark.full
def test_the_export_check_notices_an_edited_and_a_stray_module(tmp_path):
    for name in ("nbs", "worldreps", "settings.ini", "pyproject.toml"):
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, tmp_path / name)
    (tmp_path / "worldreps/stray.py").touch()
    with (tmp_path / "worldreps/data.py").open("a") as module:
        module.write("edited = True\n")
    assert differences(tmp_path) == ["worldreps/data.py", "worldreps/stray.py"]


def oldest_allowed():
    """Each dependency at its lower bound. The development environment has the newest."""
    wanted = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["dependencies"]
    assert all(">=" in each or "==" in each for each in wanted)
    return [each.partition(",")[0].replace(">=", "==") for each in wanted]


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    """A folder with a wheel, a git repository of the source, and a new environment with the oldest dependencies."""
    folder = tmp_path_factory.mktemp("clean")
    call(sys.executable, "-m", "build", "--no-isolation", "--outdir", folder, ROOT)
    shutil.unpack_archive(next(folder.glob("*.tar.gz")), folder / "unpacked")
    source = next((folder / "unpacked").iterdir()).rename(folder / "source")
    for words in ["init"], ["add", "."], ["commit", "--no-gpg-sign", "--no-verify", "-m", "The source"]:
        call("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", *words, cwd=source)
    venv.create(folder / "env", with_pip=True)
    (folder / "oldest.txt").write_text("\n".join(oldest_allowed()))
    # PyTorch's CUDA libraries are gigabytes, which uv unpacks far sooner than pip. UV_TORCH_BACKEND=cpu avoids them.
    install = BIN / "uv", "pip", "install", "--no-cache", "--python", folder / "env/bin/python"
    call(*install, "--constraint", folder / "oldest.txt", *folder.glob("*.whl"))
    yield folder
    shutil.rmtree(folder)


@pytest.mark.full
def test_a_clean_install_runs_and_sweeps_outside_the_checkout_with_no_compiler(clean, coarse, tmp_path):
    tools = clean / "env/bin"
    unset = dict.fromkeys(["CC", "PYTHONPATH", "PYTHONDONTWRITEBYTECODE"], "")  # or each kernel compiles pandas again
    bare = {"cwd": tmp_path, "env": os.environ | {"PATH": str(tools)} | unset}
    listing = tools / "pip", "show", "--files", "worldreps"
    from_wheel = {line for line in call(*listing).splitlines() if line.startswith("  worldreps/") and "pyc" not in line}
    call(tools / "pip", "install", "--force-reinstall", "--no-deps", f"git+file://{clean}/source")
    assert from_wheel < set(call(*listing).splitlines())  # so what follows holds of both
    opening = "from worldreps.pretrained import load; load().model(0); print(load())"  # step 0 is drawn from its seed
    assert "probe R²" in call(tools / "python", "-c", opening, **bare)

    assert call(tools / "python", "-c", TRACED, **bare).startswith("2.11.")
    assert "  worldreps/_shipped/nbs/benchmarks/speed.ipynb" in from_wheel
    call("worldreps", "run", "--preset", "smoke", "--set", "device=cpu", **bare)
    (folder,) = tmp_path.glob("runs/smoke-*")
    assert Run(folder).record["attempts"][0]["path"] == "tree" and (folder / "report.html").exists()
    call("worldreps", "sweep", "pretraining-faithful", "--preset", "smoke", "--seeds", "0,1", **bare)
    results = tmp_path / "reports/pretraining-faithful/smoke-seeds-0-1"
    assert len(pd.read_csv(results / "models.csv")) == 2 and (results / "fig6.png").exists()
    assert len(call("worldreps", "runs", **bare).splitlines()) == 1 + 2
    status, _, err = finish(start("worldreps", "export", "laptop", "model", **bare))
    assert status == 2 and "hf" in err and "Traceback" not in err


@pytest.mark.full
def test_the_tools_benchmark_writes_its_tables(tmp_path):
    page = call(COMMAND, "bench", "--tools", "--preset", "smoke", "--reports", tmp_path)
    table = pd.read_csv(tmp_path / "tools.csv")
    assert set(table.part) == {"commands", "training", "first", "again"} and all(what in page for what in table.what)


@pytest.mark.full
def test_the_speed_benchmark_writes_its_tables(tmp_path):
    page = call(COMMAND, "bench", "--preset", "smoke", "--set", "compile=false", "--reports", tmp_path)
    race = pd.read_csv(tmp_path / "speed.csv")
    assert race.groupby("contender").size()[["worldreps", "transformers, padded"]].tolist() == [7, 7]
    assert page.strip() == (tmp_path / "speed.md").read_text("utf-8").strip()
    assert (race.rows_per_second > 0).all()


@pytest.mark.full
def test_the_target_benchmark_accounts_for_a_step(tmp_path):
    page = call(COMMAND, "bench", "--target", "--preset", "smoke", "--reports", tmp_path)
    split, targets = pd.read_csv(tmp_path / "step.csv"), pd.read_csv(tmp_path / "target.csv")
    assert {"products", "attention", "the loss", "making rows", "evaluation"} < set(split.part) and split.ms.min() > 0
    assert targets.step.isna().all() and page.count("not reached") == len(targets)
    assert 100 < int(page.split()[-2].replace(",", "")) < 1500  # the last peak of memory, in MB


@pytest.mark.full
def test_the_steps_benchmark_tries_each_shortcut_and_teaches_both_parents(tmp_path):
    where = "--runs", tmp_path / "runs", "--reports", tmp_path
    page = call(COMMAND, "bench", "--steps", "--preset", "smoke", "--set", "steps=4", *where)
    table = pd.read_csv(tmp_path / "steps.csv")
    assert (table.shortfall > 1).all() and all(f"| {recipe} |" in page for recipe in table.recipe)
    assert "first_cities=100" in table.command.iloc[-1] and len(list(tmp_path.glob("runs/smoke-finetune-*"))) == 4


@pytest.mark.full
def test_the_recipe_benchmark_writes_its_tables(tmp_path):
    page = call(COMMAND, "bench", "--recipe", "--preset", "smoke", "--reports", tmp_path)
    table = pd.read_csv(tmp_path / "recipe.csv")
    assert set(table.part) == {"recipe", "ablation", "demo"} and table.probe_r2.notna().all()
    assert all(f"| {label} |" in page for label in table.label[table.part == "ablation"])


@pytest.mark.full
def test_the_demo_finds_the_map(tmp_path):
    out = call(sys.executable, "-c", PEAK, COMMAND, "run", "--set", "device=cpu", "--out", tmp_path)
    metrics = json.loads((tmp_path / "metrics.json").read_text())
    assert metrics["probe_r2"] >= 0.95 and metrics["probe_r2_untrained"] < 0.1
    for name, score in metrics["scores"].items():
        assert score > 0.85 if TASKS[name].labels else score < metrics["baselines"][name] / 3
    assert 2e8 < int(out.split()[-1]) * (1 if sys.platform == "darwin" else 1024) < 2e9


@pytest.mark.full
def test_the_demo_finds_the_map_of_an_even_world_too():
    """The real cities' recipe leaves this one at an R² of 0."""
    job = plan("demo", settings="cities=2000 steps=700 checkpoints=1 test_rows=20 device=cpu", world="uniform")
    assert pretrain(job, progress=False).metrics["probe_r2"] >= 0.9
