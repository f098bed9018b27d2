"""The manual's links, its commands, and the pages that are too slow for nbdev_test."""

import re
import shlex
import shutil

import nbformat
import numpy as np
import pytest
from nbclient import NotebookClient
from processes import BIN, ROOT, call
from typer.main import get_command
from typer.testing import CliRunner

from worldreps._cli import app
from worldreps.findings import Findings
from worldreps.language_models import tiny_model
from worldreps.world import real_world


def prose(path):
    if path.suffix == ".md":
        return path.read_text("utf-8")
    return "\n".join(cell.source for cell in nbformat.read(path, 4).cells if cell.cell_type == "markdown")


PAGES = {path: prose(path) for pattern in ("*.md", "nbs/**/*.ipynb", "reports/**/*.md") for path in ROOT.glob(pattern)}
PAGES = {path: text for path, text in PAGES.items() if ".ipynb_checkpoints" not in path.parts}
COMMANDS = {
    line.partition(" #")[0].strip()
    for text in PAGES.values()
    for block in re.findall(r"```sh\n(.*?)```", text, re.DOTALL)
    for line in block.splitlines()
    if line.startswith("worldreps ")
}


def save_tiny(folder):
    """A folder with a model's name stands in for the Hub."""
    for part in (tiny := tiny_model()).source, tiny.tokenizer:
        part.save_pretrained(folder)


def test_every_link_leads_somewhere_and_every_page_of_the_guide_is_listed():
    links = {path: re.findall(r"\]\((?!https?:|#)([^)#\s]+)", text) for path, text in PAGES.items()}
    assert [(path.name, link) for path in links for link in links[path] if not (path.parent / link).exists()] == []
    contents = ROOT / "nbs/index.ipynb"
    assert set(ROOT.glob("nbs/guide/*.ipynb")) <= {contents.parent / link for link in links[contents]}


def test_no_caption_puts_a_full_stop_after_a_question():
    assert [path.name for path, text in PAGES.items() if "?.*" in text] == []


def test_every_command_has_only_options_that_exist():
    assert len(COMMANDS) > 20
    for _, name, *words in map(shlex.split, COMMANDS):
        get_command(app).commands[name].make_context(name, words)


def test_the_readmes_findings_are_the_ledgers():
    """Each row of its table links to a claim, and gives its verdict, its numbers and whether it was revised."""
    rows = re.findall(
        r'^\| \[.*?\]\(.*? "([\w-]+)/([\w-]+)"\) \|.*?\| (.*?) \| (.*?) \|$', PAGES[ROOT / "README.md"], re.M
    )
    assert len(rows) >= 8
    for study, name, ours, verdict in rows:
        claim = Findings(study)["verdicts"].set_index("claim").loc[name]
        true = claim.measured, np.mean([float(word) for word in claim.each_control.split()])
        written = re.findall(r"-?\d+\.?\d*", ours.replace("−", "-").replace(",", ""))
        assert verdict.strip("*†‡") == claim.verdict and written, name
        assert verdict.endswith(("†", "‡")) == claim.history.startswith("revised"), name
        assert verdict.endswith("‡") == ("same seeds" in claim.history), name
        assert [float(text) for text in written] == [
            round(x, len(text.partition(".")[2])) for x, text in zip(true, written)
        ], name


@pytest.mark.parametrize(("page", "most"), [("README.md", 1000), ("reports/README.md", 1500)])
def test_a_front_page_is_short(page, most):
    assert len(re.findall(r"\S*\w\S*", re.sub(r"\]\(.*?\)", "", PAGES[ROOT / page]))) < most


def test_the_readmes_python_runs(capsys):
    for block in re.findall(r"```python\n(.*?)```", PAGES[ROOT / "README.md"], re.DOTALL):
        exec(block, {})
    assert float(capsys.readouterr().out.split()[0]) > 0.9


@pytest.mark.full
@pytest.mark.parametrize(
    "line", sorted(line for line in COMMANDS if not re.search(r" bench| runs\b| stack| draw|ADDRESS", line))
)
def test_each_command_works_in_small(line, tmp_path, monkeypatch, no_kernel, patchable):
    """Runs are cut short and sweeps are dry. Other tests have `runs`, whole sweeps, stacks, a cluster and `bench`."""
    cities = real_world(60).cities[["name", "lat", "lon"]]
    cities.to_csv(tmp_path / "cities.csv", index=False)
    cities.to_csv(tmp_path / "orte.csv", index=False, header=["Ort", "Breite", "Länge"])
    (tmp_path / "triples.csv").write_text("head,relation,tail\n" + "".join(f"p{n},next,p{n + 1}\n" for n in range(60)))
    shutil.copytree(ROOT / "nbs/guide", tmp_path / "nbs/guide")
    if named := re.search(r"--model ([\w-]+/[^/:\s]+)(\s|$)", line):
        save_tiny(tmp_path / named[1])
    _, name, *words = shlex.split(
        re.sub(r" --preset \w+", "", line) if re.match("worldreps (run|sweep)", line) else line
    )
    words = [re.sub(r"^steps=\d+", "steps=2", word) for word in words]
    small = {"run": ["--preset", "smoke", "--set", "steps=2"], "sweep": ["--dry-run"]}
    small["sweep"] += [] if "own_study" in line else ["--preset", "smoke"]  # that study has only one preset
    small["sweep"] += [] if "--seeds" in words else ["--seeds", "0"]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("worldreps.training.Stepper.pace", lambda *given: 0.01)  # a dry run's estimate takes seconds
    out = CliRunner().invoke(app, [name, *words, *small.get(name, [])], catch_exceptions=False).stdout
    assert {"run": "Report: ", "sweep": " jobs: ", "export": "Model: ", "world": "id,name", "sample": ")="}[name] in out


@pytest.mark.full
@pytest.mark.parametrize(
    ("page", "usual", "less"),
    [
        ("own_task", "cities=300 steps=1200 batch=128", "cities=40 steps=300 batch=64"),
        ("gpt2", "[:1000]", "[:250]"),
        ("own_model", '[0, 1, 2], "checkpoints=4"', '[0, 1], "checkpoints=1 steps=5 test_rows=9"'),
        ("own_study", "steps=1500", "steps=1500"),
        (
            "language_model",
            '[0, 1, 2], "cities=200", "new_cities=20 rows=3000 rehearsal=250"',
            '[0, 1], "cities=40 steps=2 batch=4 test_rows=4", "new_cities=5 rows=20 steps=2 batch=4 test_rows=4"',
        ),
    ],
    ids=["own_task", "gpt2", "own_model", "own_study", "language_model"],
)
def test_a_slow_page_runs_at_a_smaller_size_and_its_assertions_hold(page, usual, less, tmp_path, coarse):
    if page == "gpt2":
        from huggingface_hub import snapshot_download

        try:
            files = ["config.json", "tokenizer*.json", "vocab.json", "merges.txt", "model.safetensors"]
            snapshot_download("openai-community/gpt2", allow_patterns=files)
        except Exception as error:  # each layer of the network raises its own kind
            pytest.skip(f"GPT-2 cannot be downloaded: {error}")
    save_tiny(tmp_path / "distilbert/distilgpt2")
    notebook = nbformat.read(ROOT / f"nbs/guide/{page}.ipynb", 4)
    assert any("assert " in cell.source for cell in notebook.cells)
    (sized,) = (cell for cell in notebook.cells if usual in cell.source)
    sized.source = sized.source.replace(usual, less)
    NotebookClient(notebook, timeout=1800, resources={"metadata": {"path": tmp_path}}).execute()


@pytest.mark.full
def test_the_page_on_a_new_kind_of_world_gets_the_whole_pipeline(tmp_path, coarse):
    """Its own assertions check the figures, the report and the probe."""
    page = ROOT / "nbs/guide/any_world.ipynb"
    call(BIN / "papermill", page, "out.ipynb", "-p", "preset", "smoke", "-r", "settings", "steps=9", cwd=tmp_path)
    assert any("image/png" in str(cell.get("outputs")) for cell in nbformat.read(tmp_path / "out.ipynb", 4).cells)
