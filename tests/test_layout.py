"""The plan of the package: what may import what."""

import ast
import inspect
import re
import sys
from graphlib import TopologicalSorter
from importlib import import_module
from importlib.util import resolve_name

from processes import ROOT, call

from worldreps._runs.edits import source_hash

FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.glob("worldreps/**/*.py")
}
SOURCES = {name: path.read_text("utf-8") for name, path in FILES.items()}
FOLDERS = {name: found[1] for name, text in SOURCES.items() if (found := re.search(r"edit: \S*nbs/api/(\w+)/", text))}


def imports(name):
    """Each name that a module imports from the package, with the module that it comes from."""
    package = name if FILES[name].name == "__init__.py" else name.rpartition(".")[0]
    for node in ast.walk(ast.parse(SOURCES[name])):
        if isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), package)
            for alias in node.names if source.startswith("worldreps") else ():
                yield (f"{source}.{alias.name}", "") if f"{source}.{alias.name}" in FILES else (source, alias.name)


def test_no_private_name_crosses_modules():
    assert [(name, *found) for name in FOLDERS for found in imports(name) if found[1].startswith("_")] == []


def test_there_is_no_cycle():
    graph = {name: {source for source, _ in imports(name)} for name in FOLDERS}
    assert len(list(TopologicalSorter(graph).static_order())) > 100


def test_a_folder_imports_only_from_those_above_it_and_from_the_appendix():
    pairs = {(name, source) for name in FOLDERS for source, _ in imports(name) if FOLDERS[source] != "9_appendix"}
    assert [(name, source) for name, source in pairs if FOLDERS[source] > FOLDERS[name]] == []


def test_a_study_imports_no_other_worlds_code():
    code = "import sys; from worldreps.study import STUDIES; STUDIES['atlantis']; print(*sys.modules)"
    assert not {"sympy", "torch", "worldreps.evidence"} & set(call(sys.executable, "-c", code).split())


def test_the_site_can_evaluate_every_signature():
    """nbdev evaluates quoted annotations, inherited ones too, with only the names that the notebook imports."""
    unknown = []
    for name in FOLDERS:
        module, notebook = import_module(name), ROOT / re.search(r"edit: \S*?(nbs/\S+ipynb)", SOURCES[name])[1]
        for each in (getattr(module, word) for word in module.__all__):
            try:
                if getattr(each, "__module__", "") == name and callable(each):
                    inspect.signature(each, eval_str=True)
            except NameError as error:
                if not re.search(rf'"from \S+ import .*\b{error.name}\b', notebook.read_text("utf-8")):
                    unknown.append((name, each.__name__, error.name))
            except ValueError:  # an exception, which has no signature
                pass
    assert unknown == []


def test_building_the_site_does_not_count_as_an_edit():
    code = "from worldreps._runs.edits import *; (PACKAGE / '_modidx.py').touch(); check_up_to_date(); print('on')"
    assert call(sys.executable, "-c", code).strip() == "on"


def test_the_hash_of_the_source_follows_a_module_and_not_the_sites_index(tmp_path, monkeypatch):
    monkeypatch.setattr("worldreps._runs.edits.PACKAGE", tmp_path)
    before = source_hash()
    (tmp_path / "_modidx.py").write_text("d = {}")
    assert source_hash() == before
    (tmp_path / "model.py").write_text("d = {}")
    assert source_hash() != before
