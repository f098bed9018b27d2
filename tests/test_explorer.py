"""The explorer: its controls without a browser, and then in a real JupyterLab."""

import io
import json
import os
import re
import shutil
import subprocess
import time

import numpy as np
import pytest
from PIL import Image
from processes import BIN, ROOT, wait_for

from worldreps.analysis import cka, pca, probe, representations
from worldreps.errors import InputError
from worldreps.explorer import build_explorer
from worldreps.explorer._scenes import COMPONENTS
from worldreps.job import plan
from worldreps.pretrained import load
from worldreps.pretraining import pretrain
from worldreps.task import define_task


def opened(run, beside=None, runs=None, tasks=()):
    explorer = build_explorer(run, beside, runs, tasks)
    return explorer, explorer.controls


def drawn(explorer, part="cities", side=0):
    trace = explorer.canvas.traces[part, side]
    assert trace.visible
    return np.column_stack([trace[axis] for axis in "xyz" if axis in trace])


def title(controls, side=0):
    return controls.figure.layout.annotations[side].text


def test_each_control_shows_what_the_library_computes():
    (explorer, c), run = opened("laptop"), load("laptop")
    assert np.allclose(drawn(explorer)[:200], run.decoded()) and np.isnan(drawn(explorer)[200:]).all()
    c.play.value = 3
    assert np.allclose(drawn(explorer)[:200], run.decoded(1050)) and "step 1,050" in title(c)
    c.layer.value, c.token.value = 2, (-3,)
    features = representations(run.model(700), run.prompts, 2, [-3])
    assert np.allclose(drawn(explorer)[:200], probe(features, run.probed.xy).predictions, atol=0.1)
    assert "step 700, layer 2" in title(c) and "nearest step kept" in title(c)
    c.view.value, c.solid.value = COMPONENTS, True
    assert np.allclose(np.abs(drawn(explorer)[:200]), np.abs(pca(features)), atol=1e-2)
    c.layer.value, c.token.value = 0, (-1,)
    assert "Every city looks the same" in title(c) and not any(trace.visible for trace in c.figure.data)


def test_two_runs_are_compared_on_the_cities_that_they_share():
    (explorer, c), small, large = opened("laptop", "demo"), load("laptop"), load("demo")
    rows = small.world.cities.merge(large.world.cities.reset_index(), on=["name", "x", "y"])["index"]
    assert f"CKA {cka(small.representations(), large.representations()[rows]):.3f} over 200" in c.likeness.value
    c.cities[0].value, c.cities[1].value = small.world.cities["name"][0].upper(), small.world.cities["name"][1]
    truth = round(np.linalg.norm(small.world.xy[0] - small.world.xy[1]))
    assert all(f"the truth is {truth}" in title(c, side) for side in (0, 1))
    assert np.allclose(drawn(explorer, "truth", 1)[:2], small.world.xy[:2])
    assert np.allclose(drawn(explorer, "model", 1)[:2], large.decoded()[rows[:2]])
    c.cities[1].value = "Atlantis 1"
    assert "demo does not know Atlantis 1" in c.answer.value and "the model says" in title(c)
    c.cities[1].value = small.world.cities["name"][1][:-1]
    assert f"Did you mean {small.world.cities['name'][1]}" in c.answer.value and "says" not in title(c)
    c.other.value = ""
    assert not title(c, 1) and "CKA" not in c.likeness.value


def test_atlantis_is_shown_where_the_model_has_it_and_where_it_is():
    (explorer, c), run = opened("atlantis-angle", "laptop"), load("atlantis-angle")
    assert "rings" in c.legend.value
    assert np.allclose(drawn(explorer), run.decoded()) and np.allclose(drawn(explorer, "island"), run.world.xy[200:])
    taught, untaught = (np.abs(drawn(explorer, side=side) - run.world.xy)[200:].mean() for side in (0, 1))
    assert taught < untaught and "over 240" in c.likeness.value


def test_a_stored_run_opens_with_its_own_names_and_tasks_and_a_damaged_one_says_so(tmp_path):
    names = ["<script>", "$x$", "Twin", "Twin", *map(str, range(26))]
    rows = (f"{name},{i * 37 % 80},{i * i % 170},<i>{i % 2}" for i, name in enumerate(names))
    (tmp_path / "odd.csv").write_text("\n".join(["name,lat,lon,region", *rows]))
    east = define_task(cities=2, labels=["WEST", "EAST"], name="east")(lambda p: p[:, 1, 0] > p[:, 0, 0])
    run = pretrain(plan("smoke", [east, "count"], settings="steps=2", world=tmp_path / "odd.csv"), progress=False)
    edited = define_task(cities=2, labels=["WEST", "EAST"], name="east")(lambda p: p[:, 1, 0] < p[:, 0, 0])
    for tasks, truth in [((), "unknown"), ([edited], "unknown"), ([east, edited], "EAST")]:
        explorer, c = opened("laptop", tasks=tasks)
        c.run.value, c.task.value = run.folder.name, "east"
        c.cities[0].value, c.cities[1].value = names[:2]
        assert f"the truth is {truth}" in title(c) and "Twin (<i>1)" in c.cities[0].options
    c.solid.value = True
    labels = [label["text"] for label in c.picture.figure["layout"]["scene"]["annotations"]]
    assert labels == ["&lt;script&gt;", "&#36;x&#36;"]
    shown = json.dumps([c.picture.figure, c.legend.value, c.answer.value])
    assert "&lt;script&gt;" in shown and not any(text in shown for text in ("<script", "$x$", "<i>"))
    c.task.value = "count"
    assert "circlecount(c_" in c.answer.value
    (run.folder / "representations/00000000.safetensors").write_text("damaged")
    c.solid.value, c.training.value = False, 0
    assert "damaged" in title(c)
    with pytest.raises(InputError, match="Did you mean 'laptop'"):
        opened("labtop")


def test_a_shipped_model_answers_only_at_the_step_that_is_shown():
    explorer, c = opened("faithful-angle", "faithful-distance")
    c.cities[0].value, c.cities[1].value = "Atlantis 1", load("faithful").world.cities["name"][0]
    c.task.value = "distance"
    islands = {}
    for checkpoint, answers in [(10, True), (0, False), (4, False)]:
        c.training.value = checkpoint
        assert f"step {100 * checkpoint:,}," in title(c) and ("the model says" in title(c)) == answers
        assert ("cannot answer" in c.answer.value) != answers
        islands[checkpoint] = np.abs(drawn(explorer)[450:] - drawn(explorer, "island")).mean()
    assert islands[10] < islands[0] / 2


def test_a_city_is_found_without_case_or_accents_and_a_near_miss_names_its_region():
    explorer, c = opened("demo")
    for typed, said in [
        ("sao paulo", "Pick 2"),
        ("Lodz", "Pick 2"),
        ("london (western europe)", "Pick 2"),
        ("tokio", "Did you mean Tokyo (Japan)"),
        ("London", "Did you mean London (Western Europe) or London (North America)?"),
    ]:
        c.cities[0].value = typed
        assert said in c.answer.value, typed


def test_a_world_that_is_all_atlantis_is_shown():
    world = load("atlantis-angle").world.within("Atlantis")
    explorer, c = opened(pretrain(plan("smoke", "angle", settings="steps=2", world=world), progress=False))
    c.solid.value, c.view.value = True, COMPONENTS
    assert np.isfinite(drawn(explorer)).all()


@pytest.fixture
def lab(tmp_path):
    """The address of the manual's page, in a JupyterLab of its own."""
    shutil.copy(ROOT / "nbs/guide/explorer.ipynb", tmp_path)
    folders = "CONFIG_DIR", "DATA_DIR", "RUNTIME_DIR"
    env = os.environ | {f"JUPYTER_{name}": str(tmp_path / "jupyter") for name in folders}
    words = ["--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0", "--LabApp.news_url=None"]
    words += ["--LabApp.extension_manager=readonly", "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate"]
    with subprocess.Popen([BIN / "jupyter-lab", *words], cwd=tmp_path, env=env, stderr=subprocess.DEVNULL) as server:
        try:
            wait_for(lambda: any("}" in file.read_text() for file in tmp_path.glob("jupyter/jpserver-*.json")), server)
            about = json.loads(next(tmp_path.glob("jupyter/jpserver-*.json")).read_text())
            yield f"{about['url']}lab/tree/explorer.ipynb?token={about['token']}"
        finally:
            server.terminate()


@pytest.mark.full
def test_in_jupyterlab_each_control_changes_the_picture(chromium, lab):
    from playwright.sync_api import expect

    tab, trouble = chromium.new_page(viewport={"width": 1400, "height": 1300}), []
    tab.set_default_timeout(120_000)
    expect.set_options(timeout=120_000)
    tab.on("request", lambda request: request.url.startswith("http") and trouble.append(request.url))
    tab.goto(lab)
    expect(tab.locator("#jp-main-statusbar")).to_contain_text("| Idle")
    tab.locator(".jp-CodeCell .cm-content").click()
    browser = tab.context.new_cdp_session(tab)
    browser.send("Emulation.setCPUThrottlingRate", {"rate": 4})  # so that the figure arrives before plotly has loaded
    tab.keyboard.press("Control+Enter")
    plot = tab.locator(".js-plotly-plot")
    expect(plot).to_contain_text("step 3,500, layer 3")
    last = np.zeros(1, bool)

    def changes(text="", least=500):
        """Wait until the title has some text, and the coloured pixels have changed and are still."""
        nonlocal last
        expect(plot).to_contain_text(text)
        before, deadline = None, time.monotonic() + 120
        while time.monotonic() < deadline:
            now = np.ptp(np.asarray(Image.open(io.BytesIO(plot.screenshot())).convert("RGB")), axis=-1) > 60
            if np.array_equal(now, before) and now.any() and (now.shape != last.shape or (now != last).sum() > least):
                last = now
                return
            before = now
        pytest.fail("The picture did not change.")

    def choose(menu, label):
        tab.locator(".widget-dropdown", has=tab.get_by_text(menu, exact=True)).locator("select").select_option(
            label=label
        )

    browser.send("Emulation.setCPUThrottlingRate", {"rate": 1})
    changes()
    wide = np.ptp(np.nonzero(last)[1])
    ys, xs = np.nonzero(last[100:-60, 80:])
    box, middle = plot.bounding_box(), len(ys) // 2
    tab.mouse.move(box["x"] + 80 + int(xs[middle]), box["y"] + 100 + int(ys[middle]), steps=5)
    name = tab.locator(".hovertext tspan.line").first.text_content()
    assert name in set(load("demo").world.cities["name"])
    tab.mouse.down()
    tab.mouse.up()
    expect(tab.get_by_placeholder("city 1", exact=True)).to_have_value(re.compile(re.escape(name)))

    tab.locator(".noUi-handle").press("Home")
    changes("step 0,")
    tab.locator(".widget-play button").first.click()
    changes("step 3,500,")
    choose("layer", "1")
    changes("layer 1")
    choose("view", COMPONENTS)
    changes("PC 1")
    tab.get_by_label("3D").check()
    changes()
    tab.mouse.move(box["x"] + 500, box["y"] + 300)
    tab.mouse.down()
    tab.mouse.move(box["x"] + 700, box["y"] + 200, steps=5)
    tab.mouse.up()
    changes()
    tab.get_by_label("3D").uncheck()
    choose("view", "the map, by a probe")
    choose("layer", "3")
    changes("layer 3: held-out")
    assert np.ptp(np.nonzero(last)[1]) == pytest.approx(wide, rel=0.02)
    tab.set_viewport_size({"width": 1000, "height": 1300})
    changes()
    assert 0.4 * wide < np.ptp(np.nonzero(last)[1]) < 0.8 * wide
    choose("run", "atlantis-angle")
    choose("beside", "atlantis-distance")
    changes("atlantis-distance")
    expect(tab.locator(".widget-html", has_text="CKA")).to_contain_text("over 240 common cities")
    tab.get_by_label("Atlantis", exact=True).uncheck()
    changes(least=100)
    for number, name in enumerate(["Atlantis 1", load("laptop").world.cities["name"][0]], 1):
        tab.get_by_placeholder(f"city {number}", exact=True).fill(name)
    expect(plot).to_contain_text("distance: the model says")
    with tab.expect_response(lambda response: response.request.method == "PUT" and "contents" in response.url):
        tab.locator("[data-command='docmanager:save']").click()
    tab.reload()
    expect(plot).to_contain_text("atlantis-distance")
    expect(plot.locator(".annotation-text", has_text="Atlantis 1")).to_have_count(2)
    assert all(url.startswith(lab.partition("/lab/")[0]) for url in trouble)
    assert not tab.locator(".jp-OutputArea [data-mime-type='application/vnd.jupyter.stderr']").count()
