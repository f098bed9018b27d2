"""Sweeps on real clusters, with real kernels: ordered, failed, interrupted and robbed of a worker."""

import os
import re
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress

import nbformat
import psutil
import pytest
from distributed import LocalCluster
from processes import BIN, ROOT, alive, assert_they_end, finish, start, wait_for
from test_training import arrays

from worldreps._plumbing.files import write_file
from worldreps._plumbing.launch import execute, series
from worldreps._plumbing.locks import locked
from worldreps._plumbing.workers import Hardware, connect, default_workers, hardware, share
from worldreps._runs.folders import is_complete
from worldreps._studies.running import run_steps
from worldreps._studies.steps import Step, step_for
from worldreps._studies.sweeping import carry_through, dry_run
from worldreps.errors import RunFailed
from worldreps.job import plan
from worldreps.pretraining import pretrain
from worldreps.store import Run
from worldreps.study import plan_sweep, sweep

TOY = """
import os, pathlib, sys
folder = pathlib.Path(folder)
folder.mkdir(exist_ok=True)
with (folder.parent / "log").open("a") as log:
    print(folder.name, os.environ["OMP_NUM_THREADS"], file=log)
exec(then)
(folder / "complete").touch()
"""


@pytest.fixture
def toy(tmp_path):
    """Steps of a notebook that logs its name and its threads, and then runs a line of ours."""
    cells = [nbformat.v4.new_code_cell("", metadata={"tags": ["parameters"]}), nbformat.v4.new_code_cell(TOY)]
    kernel = {"name": "python3", "display_name": "python3", "language": "python"}
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel}), tmp_path / "toy.ipynb")

    def step(name, then="", **options):
        parameters = {"folder": str(tmp_path / name), "then": then}
        return Step(tmp_path / "toy.ipynb", parameters, tmp_path / name, **options)

    return step


def kernels_of(process):
    return [child for child in psutil.Process(process.pid).children(True) if "ipykernel_launcher" in child.cmdline()]


def test_a_failure_stops_only_the_steps_that_need_it(toy, tmp_path):
    parent, bad = (
        toy(
            "parent",
            "assert os.environ.keys() & {'GOMP_SPINCOUNT', 'OMP_WAIT_POLICY'} and os.environ['MALLOC_MMAP_THRESHOLD_']",
        ),
        toy("bad", "1 / 0", cost=2),
    )
    child, orphan = toy("child", needs=(parent,), cost=9), toy("orphan", needs=(bad,))
    failures = run_steps([child, orphan, parent, parent, bad], workers=1, threads=3)
    assert (tmp_path / "log").read_text().splitlines() == ["bad 3", "parent 3", "child 3"]
    assert is_complete(child.folder) and (child.folder / "notebook.ipynb").exists()
    assert failures[0].startswith("bad (toy.ipynb): ZeroDivisionError") and "bad/failed.ipynb" in failures[0]
    assert failures[1:] == ["orphan (toy.ipynb): It was not started, because it needs bad."]


@pytest.mark.full
def test_a_trifling_step_gives_no_estimate_of_the_time_left(toy, capsys):
    copied = toy("copied", cost=1e-6)
    assert run_steps([toy("trained", needs=(copied,), cost=1), copied], workers=1) == []
    shown = capsys.readouterr().err
    assert "1/2 jobs done, ? left" in shown and shown.split("\r")[-1].startswith("100%")


@pytest.mark.full
def test_a_step_that_exits_early_or_loses_its_kernel_is_a_failure_and_alone_is_tried_again(toy, tmp_path):
    steps = [toy("early", "sys.exit(0)"), toy("killed", "os.kill(os.getpid(), 9)"), toy("good")]
    early, killed = sorted(run_steps(steps, workers=2))
    assert "is not complete" in early and "kernel was killed" in killed
    assert run_steps([toy("early"), toy("killed"), toy("good")], workers=2) == []
    assert run_steps([toy("early")], workers=1, force=True) == []
    log = [line.split() for line in (tmp_path / "log").read_text().splitlines()]
    assert sorted(name for name, _ in log) == ["early"] * 3 + ["good"] + ["killed"] * 2
    cores = len(hardware().cores)
    assert int(log[0][1]) == max(cores // 2, 1) and int(log[-1][1]) == cores


def test_workers_split_cores_and_take_gpus_in_turn():
    node = Hardware("node", tuple(range(12)), ("4", "7"))
    crowd = {name: (node, 1) for name in "abc"}
    assert [share(name, crowd)["CUDA_VISIBLE_DEVICES"] for name in crowd] == ["4", "7", "4"]
    assert {share(name, crowd)["MKL_NUM_THREADS"] for name in crowd} == {"4"}
    # As under Slurm, which gives each worker cores and a GPU of its own.
    confined = {"a": (Hardware("node", (0, 1), ("4",)), 1), "b": (Hardware("node", (2, 3, 4), ("7",)), 1)}
    assert [share(name, confined)["OMP_NUM_THREADS"] for name in confined] == ["2", "3"]
    assert [share(name, confined)["CUDA_VISIBLE_DEVICES"] for name in confined] == ["4", "7"]


def test_a_containers_quota_limits_the_threads():
    crowd = dict.fromkeys("ab", (Hardware("node", tuple(range(64)), (), quota=4), 1))
    assert share("a", crowd)["OMP_NUM_THREADS"] == "2"


@pytest.mark.parametrize(("asked", "threads"), [("3", 3), ("4,2", 4), ("", None), ("0", None)])
def test_a_sweep_gives_each_job_the_threads_that_the_user_asks_for(asked, threads, tmp_path, monkeypatch):
    given = []
    monkeypatch.setenv("OMP_NUM_THREADS", asked)
    monkeypatch.setattr("worldreps._studies.sweeping.run_steps", lambda *options: given.append(options[-1]) or [])
    monkeypatch.setattr("worldreps._studies.sweeping.write_up", lambda *given: [])
    carry_through([plan_sweep("pretraining-faithful", "smoke", 0, reports=tmp_path)], 1, *[None] * 4)
    assert given == [threads]


@pytest.mark.full
def test_a_local_cluster_listens_on_loopback_alone_and_leaves_our_environment(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    before = dict(os.environ)
    with connect(1):
        ours = [psutil.Process(), *psutil.Process().children(True)]
        sockets = [each for process in ours if alive(process) for each in process.net_connections()]
        assert {each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN} == {"127.0.0.1"}
    assert dict(os.environ) == before


def test_a_dry_run_lists_what_is_done_and_makes_nothing(tmp_path):
    steps = plan_sweep("pretraining-singles", "smoke", 0, runs=tmp_path).steps[:2]
    steps[0].folder.mkdir()
    (steps[0].folder / "complete").touch()
    done, left, count, estimate = dry_run(steps, workers=2, force=False).splitlines()
    assert done.startswith("done  smoke-distance-seed0") and left.startswith("left  smoke-area-seed0")
    assert count == "2 jobs: 1 done, 1 left." and estimate.startswith("Estimate: about")
    assert list(tmp_path.iterdir()) == [steps[0].folder]


@pytest.mark.full
def test_a_worker_killed_in_mid_run_loses_nothing_even_in_a_forced_sweep(cluster, tmp_path):
    (address, workers), job = cluster, plan("smoke", "angle", settings="steps=3000 checkpoints=20 batch=8")
    step = step_for(job)
    with ThreadPoolExecutor() as background:
        failures = background.submit(run_steps, [step], 0, address, force=True, threads=1)
        wait_for(lambda: (step.folder / "weights/00000300.safetensors").exists() or failures.done(), workers[0])
        (busy,) = filter(kernels_of, workers)
        kernels, early = kernels_of(busy), (step.folder / "weights/00000150.safetensors").stat().st_mtime_ns
        busy.kill()
        assert failures.result(timeout=600) == []
    assert_they_end(kernels)
    assert len(Run(step.folder).record["attempts"]) == 2
    assert (step.folder / "weights/00000150.safetensors").stat().st_mtime_ns == early
    assert arrays(step.folder) == arrays(pretrain(job, tmp_path / "whole", progress=False).folder)


def started(process, word):
    """Whether a process has a descendant with a word in its command."""
    with suppress(psutil.Error):
        return any(word in " ".join(child.cmdline()) for child in psutil.Process(process.pid).children(True))


@pytest.mark.full
@pytest.mark.parametrize("moment", ["planning", "cluster", "kernel", "training", "tables", "figures", "SIGKILL"])
def test_a_stopped_sweep_leaves_nothing_training(tmp_path, moment):
    words = ["sweep", "pretraining-faithful", "--preset", "smoke", "--seeds", "0", "--workers", "1"]
    words += [] if moment in ("tables", "figures") else ["--set", "steps=1000000"]
    with (log := tmp_path / "err").open("w") as err:
        process = subprocess.Popen([BIN / "worldreps", *words], cwd=tmp_path, stderr=err, start_new_session=True)
    reached = {
        "planning": lambda: psutil.Process(process.pid).memory_info().rss > 100e6,  # PyTorch is being imported
        "cluster": lambda: started(process, "spawn_main"),
        "kernel": lambda: started(process, "ipykernel"),
        "tables": lambda: "Making the tables" in log.read_text(),
        "figures": lambda: "Drawing" in log.read_text() and started(process, "ipykernel"),
    }
    wait_for(reached.get(moment, lambda: any(tmp_path.glob("runs/*/resume.safetensors"))), process)
    family = psutil.Process(process.pid).children(True)
    if moment == "SIGKILL":
        process.kill()
    else:
        os.killpg(process.pid, signal.SIGINT)  # a terminal signals the group
    assert process.wait(120) == (-9 if moment == "SIGKILL" else 130), log.read_text()
    assert_they_end(family)
    ours = re.compile(r"|Making the tables.*|Drawing .*|.*jobs done.*|Stopped\. To resume.*")
    said = log.read_text().splitlines()
    assert "Traceback" not in log.read_text() and (moment == "SIGKILL" or all(map(ours.fullmatch, said))), said
    assert sum("To resume" in line for line in said) == (moment != "SIGKILL")


@pytest.mark.full
def test_a_stopped_sweep_ends_its_kernel_on_a_cluster_that_lives_on_and_restarts_no_more_runs(
    cluster, toy, monkeypatch
):
    (address, workers), steps = cluster, [toy(name, "import time; time.sleep(900)") for name in "abcd"]
    for step in steps:
        write_file(step.folder / "complete", "")
    kernels = []

    def interrupt(ended):
        wait_for(lambda: all(map(kernels_of, workers)), workers[0])
        kernels.extend(kernel for worker in workers for kernel in kernels_of(worker))
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("distributed.as_completed.__next__", interrupt)
        run_steps(steps, 0, address, force=True)
    assert_they_end(kernels)
    assert run_steps([toy("next")], 0, address) == []
    assert sum(step.done for step in steps) == len(steps) - len(workers) > 0


def test_a_series_reuses_one_kernel_of_this_python_and_empties_it(tmp_path):
    code = "import os, sys; print(os.getpid(), sys.prefix, 'left' in dir() or 'left' in str(In[:-1])); left = 1"
    missing = {"name": "missing", "display_name": "missing", "language": "python"}
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(code)], metadata={"kernelspec": missing})
    nbformat.write(notebook, source := tmp_path / "in.ipynb")
    with series() as name:
        for target in "first", "second":
            execute(source, {}, tmp_path / target, series=name)
        (said,) = {nbformat.read(tmp_path / each, 4).cells[-1].outputs[0].text for each in ("first", "second")}
        kernel = psutil.Process(int(said.split()[0]))
        assert said == f"{kernel.pid} {sys.prefix} False\n" and "MALLOC_TRIM_THRESHOLD_" in kernel.environ()
    assert not alive(kernel)


@pytest.mark.full
def test_the_command_names_each_failed_job_and_exits_with_1(tmp_path):
    words = ["sweep", "pretraining-faithful", "--preset", "smoke", "--seeds", "0", "--set", "lr=1e12"]
    status, _, err = finish(start(BIN / "worldreps", *words, cwd=tmp_path))
    assert status == 1 and "Traceback" not in err and "0/1 jobs done, 1 failed" in err
    assert "- smoke-all-seed0" in err and "(pretrain.ipynb): Training stopped" in err and "failed.ipynb" in err
    assert "To make them: worldreps sweep pretraining-faithful --preset smoke --seeds 0 --set lr=" in err
    assert not (tmp_path / "reports/claims.csv").exists()


def test_a_sweep_whose_jobs_fail_leaves_its_saved_results_alone(tmp_path, monkeypatch):
    reports = shutil.copytree(ROOT / "reports/boolean", tmp_path / "reports/boolean").parent
    before = {path: path.read_bytes() for path in reports.rglob("*.*")}
    monkeypatch.setattr("worldreps._studies.sweeping.run_steps", lambda *given: ["It broke."])
    with pytest.raises(RunFailed, match="It broke"):
        sweep("boolean", reports=reports)
    assert {path: path.read_bytes() for path in reports.rglob("*.*")} == before


def test_a_worker_needs_no_torch():
    code = "import sys, worldreps._studies.running; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_a_card_that_pytorch_cannot_use_leaves_a_worker_for_each_core(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setattr("worldreps._plumbing.workers._torch_has_a_gpu", lambda: False)
    assert hardware().gpus == () and default_workers() == default_workers(gpus=False)


def test_a_lock_is_broken_only_if_another_machine_has_fallen_silent(tmp_path, monkeypatch):
    def contend():
        with locked(tmp_path / "lock", lambda: None, patience=1):
            return "had it"

    with ThreadPoolExecutor() as background, locked(tmp_path / "lock", lambda: None, patience=1000):
        waiting = background.submit(contend)
        assert not wait([waiting], timeout=1.5).done  # we are silent, but on its own machine
        monkeypatch.setattr("socket.gethostname", lambda: "another")
        assert waiting.result(timeout=300) == "had it"


@pytest.mark.full
def test_a_sweep_says_that_no_worker_has_come_and_carries_on_when_one_does(toy, monkeypatch):
    with LocalCluster(
        n_workers=0,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
    ) as cluster:
        said = []
        monkeypatch.setattr("worldreps._studies.running._MINDING", 0.2)
        monkeypatch.setattr(
            "worldreps._studies.running.say", lambda text: said.append(text) or len(said) < 2 or cluster.scale(1)
        )
        assert run_steps([toy("late")], 0, cluster.scheduler_address) == []
    assert "has no worker" in said[1]
