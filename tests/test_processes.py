"""The real command and real kernels: started, interrupted, killed and raced."""

import json
import os
import signal

import nbformat
import psutil
import pytest
from processes import BIN, ROOT, assert_they_end, finish, start, wait_for
from test_training import arrays

from worldreps._runs.folders import is_complete
from worldreps.job import plan
from worldreps.pretraining import pretrain
from worldreps.store import Run

# A kernel looks for its parent once a second, so the steps after the 300th must take far longer, on any processor.
STEPS = 3000
LONG = f"steps={STEPS} checkpoints=20 batch=8"
RUN = [BIN / "worldreps", "run", "--preset", "smoke", "--tasks", "angle"]


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    return pretrain(plan("smoke", "angle", settings=LONG), tmp_path_factory.mktemp("whole"), progress=False)


@pytest.mark.full
def test_run_uses_this_python_whatever_kernels_are_installed(tmp_path):
    decoy = tmp_path / "jupyter/kernels/python3"
    decoy.mkdir(parents=True)
    (decoy / "kernel.json").write_text(json.dumps({"argv": ["false"], "display_name": "x", "language": "python"}))
    env = os.environ | {"JUPYTER_PATH": str(tmp_path / "jupyter")}
    odd = "a {b} \"c\" 'é' $d"
    status, out, err = finish(start(*RUN, "--out", odd, "--runs", odd, cwd=tmp_path, env=env))
    assert status == 0, err
    assert "40/40" in err and "Held-out probe R²" in out and "Warning" not in err
    assert all((tmp_path / odd / name).exists() for name in ("report.html", "map.png", "metrics.json"))
    notebook = nbformat.read(plan("smoke", "angle").folder(tmp_path / odd) / "notebook.ipynb", 4)
    assert notebook.metadata.papermill.parameters["tasks"] == "angle"
    assert sum("image/png" in out.get("data", {}) for cell in notebook.cells for out in cell.get("outputs", [])) == 4


@pytest.mark.full
@pytest.mark.parametrize(
    ("victim", "how", "status"),
    [("command", "SIGINT", 130), ("command", "SIGKILL", -9), ("command", "SIGTERM", -15), ("kernel", "SIGKILL", 1)],
)
def test_a_stopped_run_leaves_no_kernel_and_resumes_exactly(uninterrupted, victim, how, status, capsys):
    folder = plan("smoke", "angle", settings=LONG).folder()
    process = start(*RUN, "--set", *LONG.split())
    wait_for((folder / "weights/00000300.safetensors").exists, process)
    (kernel,) = psutil.Process(process.pid).children()
    (process if victim == "command" else kernel).send_signal(getattr(signal, how))
    stopped, _, err = finish(process)
    assert stopped == status and "Traceback" not in err, err
    assert_they_end([kernel])
    assert not is_complete(folder)  # it died; it did not train on to the end

    early = (folder / "weights/00000150.safetensors").stat().st_mtime_ns
    if how == "SIGINT":
        status, _, err = finish(start(*RUN, "--set", *LONG.split()))
        assert status == 0 and "Resuming" in err
    else:  # the call that the command makes, without the wait for another kernel
        assert pretrain(plan("smoke", "angle", settings=LONG)) and "Resuming" in capsys.readouterr().err
    assert (folder / "weights/00000150.safetensors").stat().st_mtime_ns == early
    assert arrays(folder) == arrays(uninterrupted.folder)


@pytest.mark.full
def test_two_commands_for_one_run_train_it_once(uninterrupted, tmp_path):
    both = [start(*RUN, "--set", *LONG.split(), "--out", tmp_path / name) for name in "ab"]
    results = [finish(process) for process in both]
    assert [status for status, _, _ in results] == [0, 0], results
    assert sum("Reusing" in err for _, _, err in results) == 1
    run = Run(plan("smoke", "angle", settings=LONG).folder())
    assert len(run.record["attempts"]) == 1 and arrays(run.folder) == arrays(uninterrupted.folder)
    assert f"{STEPS}/{STEPS}" in (run.folder / "notebook.ipynb").read_text()  # that of the one that trained
    assert (tmp_path / "a/metrics.json").read_text() == (tmp_path / "b/metrics.json").read_text()


@pytest.mark.full
def test_divergence_ends_the_command_with_a_message():
    status, _, err = finish(start(*RUN, "--set", "lr=1e12"))
    assert status == 1 and "NaN" in err and "failed.ipynb" in err and "Traceback" not in err


@pytest.mark.full
def test_plain_papermill_runs_the_notebook_and_a_misspelt_parameter_stops_it(tmp_path):
    words = [BIN / "papermill", ROOT / "nbs/experiments/pretrain.ipynb", tmp_path / "out.ipynb"]
    words += ["-p", "tasks", "angle,compass", "-p", "preset", "smoke", "-p", "runs", tmp_path / "store"]
    status, _, err = finish(start(*words, "-p", "sead", "1"))
    assert status != 0 and "Did you mean 'seed'" in err and not (tmp_path / "store").exists()
    status, _, err = finish(start(*words, "-p", "seed", "1"))
    assert status == 0, err
    assert (plan("smoke", "angle,compass", 1).folder(tmp_path / "store") / "report.html").exists()


WHILE_FREEING = """
import signal, time
from worldreps._cli import app, main

class Freed:
    def __del__(self):
        signal.raise_signal(signal.SIGINT)

@app.command()
def wait():
    Freed()
    time.sleep(20)

main()
"""


def test_ctrl_c_stops_a_command_even_while_python_frees_an_object():
    status, _, err = finish(start(BIN / "python", "-c", WHILE_FREEING, "wait"))
    assert (status, err.strip()) == (130, "Stopped. To resume, repeat the command.")
