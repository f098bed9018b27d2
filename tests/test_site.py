"""The site that `make docs` builds, and the page of 3D views. WORLDREPS_SITE=_docs tests one that is already built."""

import ast
import json
import os
import re
import shutil
from functools import cache, partial
from html.parser import HTMLParser
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread
from urllib.parse import unquote, urlsplit

import pytest
from processes import BIN, ROOT, call, run_cells

NBS, PHONE = ROOT / "nbs", {"width": 390, "height": 844}
NOTEBOOKS = sorted(path.relative_to(NBS) for path in NBS.rglob("*.ipynb") if ".ipynb_checkpoints" not in path.parts)


def test_the_sidebar_lists_every_notebook_and_nothing_that_is_gone():
    sidebar = (NBS / "_quarto.yml").read_text("utf-8").partition("sidebar:")[2]
    pages, folders = re.findall(r"[\w/-]+\.ipynb", sidebar), re.findall(r"contents: ([\w/]+)/\*", sidebar)
    missing = [
        page for page in NOTEBOOKS if page.as_posix() not in pages and not any(map(page.is_relative_to, folders))
    ]
    assert not missing, "Add these to nbs/_quarto.yml."
    assert not [name for name in pages + folders if not (NBS / name).exists()]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    if built := os.environ.get("WORLDREPS_SITE"):
        return Path(built).resolve()
    if not shutil.which("quarto"):
        pytest.skip("there is no quarto on PATH")
    copy = tmp_path_factory.mktemp("site").resolve()
    for name in "nbs", "reports", "data", "worldreps":
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("runs", ".*"))
    for name in "settings.ini", "pyproject.toml":
        shutil.copy(ROOT / name, copy)
    path = f"{BIN}{os.pathsep}{os.environ['PATH']}"
    call(BIN / "nbdev_docs", "--n_workers", "0", cwd=copy, env=os.environ | {"PATH": path})
    return copy / "_docs"


@cache
class Page(HTMLParser):
    """A page's anchors, the addresses that it names, and its text."""

    def __init__(self, path):
        super().__init__()
        self.anchors, self.addresses, self.parts = {""}, [], []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attrs):
        self.anchors |= {value for name, value in attrs if name == "id"}
        self.addresses += [value for name, value in attrs if name in ("href", "src") and value]

    def handle_data(self, data):
        self.parts.append(data)


def page_of(notebook, site):
    return site / notebook.with_name(re.sub(r"^\d+_", "", notebook.stem) + ".html")


def pages_of(site):
    pages = sorted(path for path in site.rglob("*.html") if "site_libs" not in path.parts)
    assert {page_of(notebook, site) for notebook in NOTEBOOKS} <= set(pages)
    return pages


@pytest.mark.full
def test_every_link_and_anchor_leads_somewhere_and_every_page_is_led_to(site):
    dead, reached = set(), set()
    for page in pages_of(site):
        for address in map(urlsplit, set(Page(page).addresses)):
            if address.scheme:
                continue
            target = Path(os.path.normpath(page.parent / unquote(address.path))) if address.path else page
            target = target / "index.html" if target.is_dir() else target
            reached |= {target} - {page}
            if not target.is_file() or address.fragment and unquote(address.fragment) not in Page(target).anchors:
                dead.add(f"{page.relative_to(site)}: {address.geturl()}")
    assert not dead, "\n".join(sorted(dead))
    assert not set(pages_of(site)) - reached


@pytest.mark.full
def test_every_exported_cell_is_on_its_page_whole(site):
    missing, shown = [], 0
    for notebook in NOTEBOOKS:
        text = "".join("".join(Page(page_of(notebook, site)).parts).split())
        for source in ("".join(cell["source"]) for cell in json.loads((NBS / notebook).read_bytes())["cells"]):
            for statement in ast.parse(source).body if source.startswith("#| export") else ():
                code, shown = ast.get_source_segment(source, statement), shown + 1
                if "".join(code.split()) not in text:
                    missing.append(f"{notebook}: {code.splitlines()[0]}")
    assert shown > 1000 and not missing, "\n".join(missing)


class Quiet(SimpleHTTPRequestHandler):
    def log_message(self, *words):
        pass


@pytest.fixture
def address(site):
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Quiet, directory=site)) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


def watched(browser, allowed):
    """A tab the size of a phone, which may load only from one address, and a list of what goes wrong in it."""
    tab, trouble = browser.new_page(viewport=PHONE), []
    tab.set_default_timeout(120_000)

    def refuse(route):
        trouble.append(f"{tab.url} asks for {route.request.url}")
        route.abort()

    tab.route(re.compile(f"^(?!{re.escape(allowed)})"), refuse)
    tab.on("pageerror", lambda error: trouble.append(f"{tab.url}: {error}"))
    tab.on("console", lambda line: line.type == "error" and trouble.append(f"{tab.url}: {line.text} {line.location}"))
    return tab, trouble


def overflow(tab):
    return tab.evaluate("document.documentElement.scrollWidth") - PHONE["width"]


@pytest.mark.full
def test_on_a_phone_no_page_overflows_or_asks_the_network_or_logs_an_error(site, address, chromium):
    tab, trouble = watched(chromium, address)
    for page in pages_of(site):
        tab.goto(address + page.relative_to(site).as_posix())
        if (pixels := overflow(tab)) > 0:
            trouble.append(f"{tab.url} is {pixels} px too wide")
    assert not trouble, "\n".join(trouble)


@pytest.mark.full
def test_the_3d_page_works_offline_and_gives_the_islands_error_and_keeps_names_as_text(chromium, tmp_path):
    import pandas as pd

    folder = shutil.copytree(ROOT / "reports/atlantis/faithful", tmp_path / "results")
    points = pd.read_csv(folder / "island_points.csv").assign(name=(name := "</script><script>window.ran = 1</script>"))
    points.to_csv(folder / "island_points.csv", index=False)
    run_cells(NBS / "figures/1_pretraining/09_three_dimensions.ipynb", {"study": folder, "out": tmp_path})
    tab, trouble = watched(chromium, (tmp_path / "views.html").as_uri())
    tab.goto((tmp_path / "views.html").as_uri())
    canvas, pictures, island = tab.locator("#map"), set(), points[points.region == "Atlantis"]
    errors = (((island.x - island.true_x) ** 2 + (island.y - island.true_y) ** 2) ** 0.5).groupby(island.tasks).mean()
    for tasks, error in errors.items():
        tab.locator("select").select_option(label=f"fine-tuned on {tasks}: Atlantis is off by {error:,.0f}")
        pictures.add(canvas.screenshot())
    box = canvas.bounding_box()
    x, y = box["x"] + box["width"] / 2, box["y"] + box["height"] / 2
    tab.mouse.move(x, y)
    assert name in tab.locator("#map + div").text_content()
    tab.mouse.down()
    tab.mouse.move(x + 60, y + 30, steps=3)
    assert len(pictures | {canvas.screenshot()}) == len(errors) + 1 > 2
    assert not trouble and tab.evaluate("window.ran") is None and overflow(tab) <= 0
