"""The site that `make docs` builds, and the page of 3D views."""

import re
import shutil

import pytest
from processes import ROOT, run_cells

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
