"""The plan of the package: what may import what."""

import ast
import inspect
import re
import sys
from graphlib import TopologicalSorter
from importlib import import_module
from importlib.util import resolve_name

from processes import ROOT, call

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
    assert not {"sympy", "worldreps.evidence"} & set(call(sys.executable, "-c", code).split())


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


def test_only_the_registry_imports_one_of_our_modules_from_a_string():
    hidden = [name for name, text in SOURCES.items() if re.search(r"import_module\(f?[\"']|__import__", text)]
    assert hidden == ["worldreps._studies.registry"]


def test_each_notebook_has_its_modules_name():
    """A folder's opening page exports its subpackage."""
    for name in FOLDERS:
        notebook = re.search(r"edit: \S*/\d+_(\w+)\.ipynb", SOURCES[name])[1]
        opens = FILES[name].name == "__init__.py" and notebook == "overview"
        assert opens or notebook == name.rpartition(".")[2].strip("_"), name
