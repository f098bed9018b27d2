"""Quarto runs this in _proc/, nbdev's copy of this folder, before it renders the site there."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

import yaml

SOURCE = Path("../nbs")


def copy_reports() -> None:
    """Bring reports/ into the site. Quarto skips a README, so each becomes its folder's index."""
    shutil.rmtree("reports", ignore_errors=True)
    shutil.copytree("../reports", "reports", ignore=shutil.ignore_patterns("smoke*"))
    for page in list(Path("reports").rglob("*.md")):
        _, title, text = re.split(r"^# (.*)$", page.read_text("utf-8"), maxsplit=1, flags=re.MULTILINE)
        page.unlink()
        index = page.with_name(page.name.replace("README", "index"))
        index.write_text(f"---\ntitle: {json.dumps(title)}\n---\n{text}", "utf-8")


def listed(folder: Path, numbered: bool = True) -> list[Any]:
    """A folder's part of the sidebar. Quarto's own would put every subfolder after the last notebook."""
    entries: list[Any] = []
    for path in sorted(folder.iterdir()):
        if path.suffix == ".ipynb":
            entries.append(path.relative_to(SOURCE).as_posix())
        elif path.name[0].isdigit() and any(path.glob("*.ipynb")):
            number, _, name = path.name.partition("_")
            title = f"{number}. " * numbered + name.replace("_", " ").capitalize()
            entries.append({"section": title, "contents": listed(path, numbered=False)})
    return entries


def write_sidebar() -> None:
    config = yaml.safe_load((SOURCE / "_quarto.yml").read_bytes())
    config["website"]["sidebar"]["contents"][-1]["contents"] = listed(SOURCE / "api")
    Path("_quarto.yml").write_text(yaml.safe_dump(config, sort_keys=False), "utf-8")


def prepare_cell(cell: dict[str, Any], original: str) -> None:
    """Mark an exported cell for site.scss. Pass HTML off as Markdown, or Quarto fetches jQuery and RequireJS for it."""
    if original.startswith("#| default_exp"):
        module = original.split()[2].removesuffix(".__init__")
        cell.update(cell_type="markdown", source=f"The blue cells are the whole of `worldreps.{module}`.")
    elif original.startswith("#| export"):
        cell["metadata"]["classes"] = "exported"
    for output in cell.get("outputs", []):
        if html := output.get("data", {}).get("text/html"):
            output["data"] = {"text/markdown": ["`````{=html}\n", "".join(html), "\n`````"]}


def prepare_notebook(page: Path) -> None:
    originals = {cell["id"]: "".join(cell["source"]) for cell in json.loads((SOURCE / page).read_bytes())["cells"]}
    notebook = json.loads(page.read_bytes())
    for cell in notebook["cells"]:
        prepare_cell(cell, originals.get(cell.get("id"), ""))
    page.write_text(json.dumps(notebook), "utf-8")


copy_reports()
shutil.copytree("../data", "data", dirs_exist_ok=True)
write_sidebar()
for page in list(Path().rglob("*.ipynb")):
    if (SOURCE / page).exists():
        prepare_notebook(page)
    else:
        page.unlink()  # nbdev keeps its copy of a notebook that was moved or deleted
