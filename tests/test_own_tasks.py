"""A user's own tasks and studies: their identity, their mistakes, and their way to a worker."""

import pickle
import runpy
import sys
from dataclasses import replace

import nbformat
import numpy as np
import pandas as pd
import pytest
from processes import BIN, call
from sklearn.metrics.pairwise import haversine_distances

from worldreps._plumbing.listing import listing
from worldreps._plumbing.user_code import find, pack, snapshot
from worldreps.data import draw
from worldreps.errors import InputError
from worldreps.finetuning import finetune, plan_finetuning
from worldreps.job import plan
from worldreps.pretraining import ask, pretrain
from worldreps.store import Run
from worldreps.study import Study, sweep
from worldreps.task import TASKS, define_task, get_task
from worldreps.world import World, entities, real_world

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
        ({"worst": 9}, lambda p: 9 * abs(p[:, 0, 0]) / abs(p).max(), "other questions are in the batch"),
        ({"labels": ["A", "B"]}, lambda p: p[:, 0, 0] > p[:, 0, 0].mean(), "other questions are in the batch"),
        ({"labels": ["A", "B"]}, lambda p: p[:, 0, 0] > 5000, "answered A to each"),
        ({"labels": ["A", "B"], "balanced": True}, lambda p: p[:, 0, 0] > 5000, "never gives that answer"),
        ({"worst": 9}, lambda p: abs(p[:, 0, 0]) / 5000, "answered 0 to each"),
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


READERS = {
    "a global": ("K = 3", "K", "K = 5"),
    "a list": ("K = [3]", "K[0]", "K[0] = 5"),
    "an array": ("K = np.array([3])", "K[0]", "K[0] = 5"),
    "a closure": ("def make():\n k = [3]\n return k, lambda: k[0]\nk, get = make()", "get()", "k[0] = 5"),
    "a class": ("class K:\n k = 3", "K.k", "K.k = 5"),
    "a method": ("class K:\n def __neg__(self): return 3\nk = K()", "-k", "K.__neg__ = lambda self: 5"),
    "a bound method": ("K = {0: 3}\nget = K.get", "get(0)", "K[0] = 5"),
    "a vectorised helper": ("K = 3\nf = np.vectorize(lambda _: K)", "f(0)", "K = 5"),
    "an attribute": ("def f(): return f.k\nf.k = 3", "f()", "f.k = 5"),
    "a cached helper": (
        "import functools\nK = 3\n@functools.cache\ndef f(n): return f(n - 1) if n else K",
        "f(2)",
        "K = 5",
    ),
    "a module": ("import my_constants", "my_constants.K", "my_constants.K = 5"),
    "a module's function": ("import my_constants", "my_constants.get()", "my_constants.K = 5"),
    "a whole module": ("import my_constants", "getattr(my_constants, 'K')", "my_constants.K = 5"),
    "another task": ("K = 3\nother = define_task(1, 9, name='a')(lambda p: K)", "other.rule(0)", "K = 5"),
}


def defined(setup, value, scope=None):
    """The namespace of a task `mine`, which adds `value` to 0 or 1."""
    scope = {"__name__": "mine", "np": np, "define_task": define_task} | (scope or {})
    exec(f"{setup}\n@define_task(cities=1, worst=99)\ndef mine(p): return (p[:, 0, 0] > 0) + {value}", scope)
    return scope


@pytest.mark.parametrize(("setup", "value", "edit"), READERS.values(), ids=READERS)
def test_a_job_trains_on_its_rule_as_it_was_planned(setup, value, edit, tmp_path, monkeypatch):
    (tmp_path / "my_constants.py").write_text("K = 3\ndef get(): return K")
    monkeypatch.syspath_prepend(tmp_path)
    scope = defined(setup, value)
    first, again = (plan("smoke", scope["mine"]) for _ in range(2))
    exec(edit, scope)
    second = plan("smoke", scope["mine"])
    sys.modules.pop("my_constants", None)
    assert first.name == again.name != second.name
    for job, least in (first, 3), (second, 5), (pickle.loads(pack(first)), 3):
        assert set(draw(job.world, job.tasks[0], 50).answers) == {least, least + 1}


def test_a_snapshot_of_a_world_keeps_its_methods_and_is_of_the_class_that_its_rules_see():
    setup = """
from worldreps.world import World, entities
K = 3
@define_task(entities=1, worst=99)
def mine(world, rows): return rows[:, 0] % 2 + world.k() * isinstance(world, Line)
class Line(World):
    tasks = [mine]
    def k(self): return K
"""
    exec(setup, scope := {"__name__": "mine", "define_task": define_task})
    line = scope["Line"](entities(a=range(40)), range(40))
    job = plan("smoke", scope["mine"], world=snapshot(line))
    assert job.name == plan("smoke", "all", world=snapshot(line)).name
    scope["K"] = 5
    assert job.name != plan("smoke", "mine", world=snapshot(line)).name
    assert set(draw(job.world, job.tasks[0], 50).answers) == {3, 4} and not job.world.latent.flags.writeable


DATA = {
    "graph": ("import networkx as nx\nD = nx.path_graph(2000)", "D[7], D.adj, D.edges", "D.add_edge(900, 1100)"),
    "weight": ("import networkx as nx\nD = nx.path_graph(2000)", "D.degree", "D[900][901]['weight'] = 2"),
    "sparse": ("import scipy.sparse as s\nD = s.eye_array(2000).tocsr()", "D.has_canonical_format", "D[900, 900] = 2"),
    "tensor": ("import torch\nD = torch.zeros(2000, dtype=torch.bfloat16)", "D + 1", "D[900] = 2"),
    "network": ("import torch\ntorch.manual_seed(0)\nD = torch.nn.Linear(50, 50)", "", "D.weight.data[20, 20] = 2"),
    "curve": ("from scipy.interpolate import interp1d\nD = interp1d(range(2000), np.zeros(2000))", "", "D.y[900] = 2"),
    "distribution": ("from scipy.stats import norm\nD = norm, norm(0, 1)", "np.random.rand()", "D = norm, norm(0, 2)"),
    "settings": ("import pydantic\nclass D(pydantic.BaseModel): a: int = 1", "", "class D(D.__base__): a: int = 2"),
    "record": ("import typing\nclass D(typing.NamedTuple): a: int = 1", "", "class D(typing.NamedTuple): a: int = 2"),
    "index": ("import pandas as pd\nD = pd.Index([*range(2000)])", "7 in D", "D = D.where(D != 900, 2)"),
    "cells": ("import pandas as pd\nD = pd.Series([np.zeros(2000), {'a', 'b', 'c'}])", "", "D[0][900] = 2"),
    "world": ("from worldreps.world import *\nD = real_world(50)", "D.ids", "D = real_world(50, seed=1)"),
    "questions": (
        "from worldreps import data, task, world\nD = data.draw(world.real_world(50), task.TASKS['angle'], 50)",
        "",
        "D.answers[30] += 1",
    ),
    "nested": ("D = {0: [1, 2], 1: [3]}", "", "D[1].insert(0, D[0].pop())"),
    "aliases": ("a, b = [1], [2]\nD = [a, b, a]", "", "D[2] = b"),
    "sets": ("D = {frozenset('abc'), frozenset('xyz'), ('p', None)}", "", "D.add('q')"),
    "set in a lambda": ("D = lambda x: x in {'ab', 'cd', 'ef', 'gh'}", "", "D = lambda x: x in {'ab', 'cd', 'ef'}"),
    "constants": ("class D:\n a = 1\n b = 2", "", "class D:\n b = 1\n a = 2"),
}


@pytest.mark.parametrize(("setup", "use", "edit"), DATA.values(), ids=DATA)
def test_one_entry_of_any_data_changes_a_listing_and_using_or_copying_the_data_does_not(setup, use, edit):
    scope = defined(setup, "(D is None)")
    before = listing(rule := scope["mine"].rule)
    exec(use, scope)
    assert listing(rule) == listing(snapshot(rule)) == before
    exec(edit, scope)
    assert listing(rule) != before


def test_a_listing_is_the_same_in_every_process(monkeypatch):
    setups = [setup for setup, _, _ in DATA.values() if "torch" not in setup and "scipy" not in setup]
    code = f"""
import numpy as np
from worldreps._plumbing.listing import listing
for setup in {setups!r}:
    exec(setup)
    print(listing(D))
"""
    outputs = set()
    for seed in "12":
        monkeypatch.setenv("PYTHONHASHSEED", seed)
        outputs.add(call(sys.executable, "-c", code))
    assert len(outputs) == 1


NETWORK = """
import enum
from dataclasses import dataclass, field
GAIN = 2
class Mode(enum.Enum):
    FAST = 1
    SLOW = 22
@dataclass(frozen=True, slots=True)
class Sizes:
    width: int = 8
    more: list = field(default_factory=list)
USUAL = Sizes()
class Base:
    depth = 1
    def __len__(self): return 4 * GAIN
class Net(Base):
    zeta, depth = 3, 1
    def __init__(self):
        super().__init__()
        self.sizes = USUAL
    @staticmethod
    def mode(): return Mode.SLOW
    @property
    def bias(self): return 0.5
"""


def test_a_class_is_listed_whole_and_alike_on_a_worker_without_its_source(tmp_path):
    def found(source):
        (tmp_path / "net.py").write_text(source)
        return find(f"{tmp_path}/net.py:Net", type, "network")

    usual = listing(found(NETWORK))
    assert listing(found(NETWORK.replace("(self):\n", "(self):  # why\n        'What.'\n"))) == usual
    edits = ("GAIN = 2", "GAIN = 3"), ("4 *", "5 *"), ("= 8", "= 9"), ("22", "23"), ("0.5", "1"), ("= USUAL", "= 0")
    assert all(listing(found(NETWORK.replace(*edit))) != usual for edit in edits)
    (tmp_path / "sent").write_bytes(pack(snapshot(found(NETWORK))))
    (tmp_path / "net.py").unlink()
    code = "from worldreps._plumbing.user_code import listing, unpack; print(listing(unpack('sent')))"
    assert call(sys.executable, "-c", code, cwd=tmp_path).strip() == str(usual)


@pytest.mark.parametrize("cache", ["", "@functools.cache"])
def test_a_file_that_a_rule_opens_is_in_its_name_and_is_never_trained_on_once_changed(cache, tmp_path):
    np.save(file := tmp_path / "table.npy", table := np.zeros(2000))
    task = defined(f"import functools\n{cache}\ndef table(): return np.load({str(file)!r})", "table()[0]")["mine"]
    job = plan("smoke", task)
    assert plan("smoke", task).name == job.name
    table[900] = 1
    np.save(file, table)
    assert plan("smoke", task).name != job.name
    sent = pickle.loads(pack(job))
    with pytest.raises(InputError, match="has changed since"):
        draw(sent.world, sent.tasks[0], 5)


def test_a_file_that_the_name_knows_nothing_of_is_refused(tmp_path):
    (file := tmp_path / "rare").write_text("1")
    job = plan("smoke", defined("", "(len(p) == 777 and int(FILE.read_text()))", {"FILE": file})["mine"])
    with pytest.raises(InputError, match="did not open when its job was named"):
        draw(job.world, job.tasks[0], 777)


def test_a_further_column_of_a_plane_is_in_the_name():
    task = define_task(entities=1, worst=999, name="size")(lambda world, rows: world["size"][rows[:, 0]])
    world, sizes = real_world(900), np.arange(900)
    unasked = min(set(sizes) - set(draw(world, TASKS["distance"], 200, split="any").cities.flat))
    tables = (world.cities.assign(size=sizes + change * (sizes == unasked)) for change in (0, 1))
    assert len({plan("smoke", task, world=replace(world, entities=table)).name for table in tables}) == 2


def test_exact_degrees_are_in_the_name_of_a_rule_that_reads_them():
    task = define_task(entities=1, worst=180, name="north")(lambda world, rows: 90 + world["lat"][rows[:, 0]])
    nudged = replace(world := real_world(60), entities=world.cities.assign(lat=world["lat"] + 1e-7))
    assert plan("smoke", task, world=world).name != plan("smoke", task, world=nudged).name


def test_a_rare_answer_is_allowed():
    world = real_world(3000)
    east = np.sort(world.xy[:, 0])[-1]
    rare = define_task(cities=1, labels=["NO", "YES"], name="rare")(lambda p: p[:, 0, 0] == east)
    assert not draw(world, rare, 200, split="any").answers.any() and plan("smoke", rare, world=world).names == ["rare"]


def test_a_world_is_found_in_a_notebook_and_its_class_is_not_mistaken_for_it(tmp_path):
    cells = [
        "from worldreps.world import *\nclass Line(World): ...",
        "line, n = Line(entities(a=[1]), [1]), 1",
        "1 / 0",
    ]
    nbformat.write(nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, cells))), tmp_path / "a.ipynb")
    assert len(snapshot(find(f"{tmp_path}/a.ipynb:line", World, "world"))) == 1
    with pytest.raises(InputError, match="has no world called 'Line'"):
        find(f"{tmp_path}/a.ipynb:Line", World, "world")
