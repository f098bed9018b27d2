"""A user's own tasks and studies: their identity, their mistakes, and their way to a worker."""

import runpy
import sys

import nbformat
import numpy as np
import pandas as pd
import pytest
from processes import BIN, call
from sklearn.metrics.pairwise import haversine_distances

from worldreps._plumbing.user_code import pack
from worldreps.errors import InputError
from worldreps.finetuning import finetune, plan_finetuning
from worldreps.job import plan
from worldreps.pretraining import ask, pretrain
from worldreps.store import Run
from worldreps.study import Study, sweep
from worldreps.task import define_task, get_task
from worldreps.world import real_world

HELPER = """
import numpy as np

def on_globe(degrees):
    lon, lat = np.radians(degrees[..., 0]), np.radians(degrees[..., 1])
    return np.stack([np.cos(lat) * np.cos(lon), np.cos(lat) * np.sin(lon), np.sin(lat)], axis=-1)
"""
TASK = """
import numpy as np
from worldreps.study import Study
from worldreps.task import define_task

RADIUS = 6371

@define_task(cities=2, worst=20_016, unit="km", degrees=True)
def great_circle(points):
    a, b = on_globe(points[:, 0]), on_globe(points[:, 1])
    return RADIUS * np.arccos((a * b).sum(-1).clip(-1, 1))

globe = Study("globe", [great_circle, ["angle", great_circle]], world="clusters", preset="smoke", seeds=[0])
"""


@pytest.fixture
def saved(tmp_path):
    def save(source=HELPER + TASK):
        (tmp_path / "mine.py").write_text(source)
        return f"{tmp_path}/mine.py:great_circle"

    return save


@pytest.fixture
def in_two_files(saved, tmp_path):
    """The task, with its helper in a module that only its own folder holds."""
    (tmp_path / "my_helpers.py").write_text(HELPER)
    return saved("from my_helpers import on_globe" + TASK)


def test_a_task_in_degrees_agrees_with_the_haversine_formula(saved):
    job = plan("smoke", saved())
    (questions,) = job.tests
    truth = 6371 * haversine_distances(np.radians(job.world.xy[:, ::-1] / 10))[tuple(questions.cities[:, :2].T)]
    assert np.abs(questions.answers - truth).max() <= 0.5001 and questions.lines()[0].startswith("great_circle(c_")
    assert "--tasks mine.py:great_circle" in job.command


@pytest.mark.parametrize(
    ("old", "new", "same"),
    [
        ("    a, b =", '    """Over the globe."""\n\n    # both ends\n    a,  b =', True),
        ("RADIUS = 6371", "RADIUS = 6371\nUNUSED = 1", True),
        ("6371", "6371.0000001", False),
        ("clip(-1, 1)", "clip(-1, 1.0)", False),
        ("axis=-1", "axis=1", False),
        ("worst=20_016", "worst=20_017", False),
    ],
)
def test_a_runs_name_follows_the_code_even_where_the_answers_do_not_change(saved, old, new, same):
    before = plan("smoke", saved()).name
    assert (plan("smoke", saved((HELPER + TASK).replace(old, new))).name == before) == same


@pytest.mark.parametrize(
    "holder",
    [
        "from types import SimpleNamespace\nk = SimpleNamespace(least=0)",
        "from fractions import Fraction\nclass k: least = Fraction(0)",
        "class K:\n    @property\n    def least(self): return 0\nk = K()",
        "class Base: least = 0\nclass K(Base): pass\nk = K()",
        "from dataclasses import dataclass\n@dataclass(slots=True)\nclass K: least: int\nk = K(0)",
    ],
)
def test_a_constant_counts_wherever_it_is_kept(saved, holder):
    task = HELPER + TASK.replace("return RADIUS", "return 0 * int(k.least) + RADIUS")
    first, again, edited = (
        plan("smoke", saved(each + task)).name for each in (holder, holder, holder.replace("0", "5"))
    )
    assert first == again != edited


def test_an_edited_helper_is_read_afresh_and_code_that_was_not_reloaded_keeps_a_name_of_its_own(
    in_two_files, saved, tmp_path
):
    before = plan("smoke", in_two_files)
    (tmp_path / "my_helpers.py").write_text(HELPER.replace("np.sin(lat)]", "0 * np.sin(lat)]"))
    assert (plan("smoke", in_two_files).tests[0].answers != before.tests[0].answers).any()

    saved()
    old = runpy.run_path(tmp_path / "mine.py")["great_circle"]
    edited = saved((HELPER + TASK).replace("clip(-1, 1)", "clip(-1, 2)"))
    with pytest.warns(UserWarning, match="great_circle has changed on disk"):
        assert plan("smoke", old).name != plan("smoke", edited).name


def test_a_task_in_degrees_is_refused_on_a_plane(saved, tmp_path):
    real_world(60).cities[["name", "lon", "lat"]].to_csv(
        file := tmp_path / "xy.csv", header=["name", "X", "Y"], index=False
    )
    with pytest.raises(InputError, match="--columns lon=x,lat=y"):
        plan("smoke", saved(), world=file)
    assert (plan("smoke", saved(), world=file, columns="lon=x,lat=y").world.xy == real_world(60).xy).all()


def test_a_notebook_names_the_same_run_as_a_script_and_runs_no_further_than_the_task(saved, tmp_path):
    magics = ["%matplotlib inline", "len?", "%%bash\nexit 1", "if True:\n    !false", "display(1)"]
    cells = map(nbformat.v4.new_code_cell, [*magics, HELPER, TASK.replace("RADIUS =", "%time RADIUS ="), "1 / 0"])
    nbformat.write(nbformat.v4.new_notebook(cells=list(cells)), tmp_path / "mine.ipynb")
    assert plan("smoke", f"{tmp_path}/mine.ipynb:great_circle").name == plan("smoke", saved()).name


@pytest.mark.parametrize(
    ("options", "rule", "cause"),
    [
        ({"worst": 9}, lambda p: p[:, 0, 0], "must be from 0 to 9"),
        ({"worst": 9}, lambda p: np.log(-np.ones(len(p))), "gave nan"),
        ({"worst": 9}, lambda p: 1, "one answer for each"),
        ({"worst": 9}, lambda p: p[:, 2], "IndexError"),
        ({"worst": 9}, lambda p: np.random.default_rng().integers(0, 9, len(p)), "two answers to one question"),
        ({}, len, "either `worst`"),
        ({"labels": ["=1+1", "B"]}, len, "cannot be a task's name or label"),
        ({"worst": 9, "name": "../up"}, len, "cannot be a task's name or label"),
        ({"worst": 9, "name": "angle"}, len, "belongs to a built-in task"),
        ({"worst": 9, "cities": 13}, len, "from 1 to 12 cities"),
    ],
)
def test_a_mistaken_task_is_refused_before_any_training(options, rule, cause):
    with pytest.raises(InputError, match=cause):
        plan("smoke", define_task(**{"cities": 2, "name": "mine"} | options)(rule))


def test_a_mistaken_reference_or_study_says_why(saved):
    for mistake, cause in [
        (lambda: get_task(saved()[:-1]), "Did you mean 'great_circle'"),
        (lambda: get_task(saved("1 / 0")), "failed with ZeroDivisionError"),
        (lambda: get_task(saved("def great_circle(p): ...")), "has no task called"),
        (lambda: Study("../up", ["angle"]), "cannot be called"),
        (lambda: Study("mine", "angle"), "needs a list"),
        (lambda: sweep(Study("mine", ["angle,area", "area,angle"]), dry_run=True), "twice"),
    ]:
        with pytest.raises(InputError, match=cause):
            mistake()


def test_a_job_reaches_a_process_that_has_none_of_the_users_files(in_two_files, tmp_path):
    job = plan("smoke", in_two_files)
    (tmp_path / "job").write_bytes(pack(job))
    for file in tmp_path.glob("*.py"):
        file.unlink()
    code = "from worldreps._plumbing.user_code import unpack; j = unpack('job')"
    code += "; import numpy; print(j.name, *j.tasks[0].answer(j.world, numpy.array([[0, 1]])))"
    name, answer = call(sys.executable, "-c", code, cwd=tmp_path).split()
    assert name == job.name and int(answer) == job.tasks[0].answer(job.world, np.array([[0, 1]]))[0] > 0


def test_a_stored_run_opens_without_the_code_and_is_fine_tuned_with_it(saved):
    job = plan("smoke", ["angle", saved()], settings="steps=2")
    run = Run(pretrain(job, progress=False).folder)
    assert "def on_globe" in "".join(run.record["own_tasks"]["great_circle"]["source"])
    replies = ask(run.model(), run.tokenizer, job.tests[1])
    assert run.task("great_circle").score(replies, job.tests[1].answers) == run.metrics["scores"]["great_circle"]
    tuned = finetune(plan_finetuning(job, job.tasks[1], settings="steps=2"), progress=False)
    assert tuned.curves.new_great_circle.notna().all() and tuned.record["parent"] == job.name


@pytest.mark.full
def test_the_commands_take_a_task_and_a_study_from_a_file(in_two_files, coarse, cluster, tmp_path):
    (elsewhere := tmp_path / "elsewhere").mkdir()
    words = ["--preset", "smoke", "--world", "clusters", "--tasks", in_two_files]
    call(BIN / "worldreps", "run", *words, cwd=elsewhere)
    (first,) = tmp_path.glob("runs/smoke-great_circle-*")
    assert "great_circle" in (first / "report.html").read_text("utf-8")
    call(BIN / "worldreps", "sweep", "../mine.py:globe", "--scheduler", cluster[0], cwd=elsewhere)
    models = pd.read_csv(elsewhere / "reports/globe/smoke/models.csv")
    assert models.tasks.tolist() == ["great_circle", "angle+great_circle"] and models.run[0] == first.name
    assert (elsewhere / "reports/globe/smoke/overview.png").exists()


@pytest.mark.full
def test_a_plain_script_sweeps_its_own_study_and_does_so_once(saved, coarse, tmp_path):
    saved(HELPER + TASK + "from worldreps.study import sweep\nprint('begun')\nprint(len(sweep(globe)), 'models')")
    out = call(sys.executable, "mine.py", cwd=tmp_path)
    assert out.count("begun") == 1 and out.endswith("2 models\n")
