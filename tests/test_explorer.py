"""The explorer: its controls without a browser, and then in a real JupyterLab."""

import base64
import io
import json
import os
import re
import shutil
import subprocess
import time

import numpy as np
import pytest
import torch
from PIL import Image
from processes import BIN, ROOT, wait_for

from worldreps.analysis import cka, pca, probe, representations
from worldreps.errors import InputError
from worldreps.explorer import COMPARISON, OPENING, build_explorer
from worldreps.explorer._scenes import COMPONENTS
from worldreps.finetuning import finetune, plan_finetuning
from worldreps.job import plan
from worldreps.pretrained import load
from worldreps.pretraining import pretrain
from worldreps.store import Run
from worldreps.task import define_task


def opened(run, beside=None, runs=None, tasks=()):
    explorer = build_explorer(run, beside, runs, tasks)
    return explorer, explorer.controls


def drawn(explorer, part="cities", side=0):
    (trace,) = (t for t in explorer.controls.picture.figure["data"] if (t["name"], t["meta"]) == (part, side))
    return np.column_stack([np.frombuffer(base64.b64decode(trace[x]["bdata"]), "<f4") for x in "xyz" if x in trace])


def title(controls, side=0):
    return [*re.findall("<b>(.*?)</div>", controls.titles.value), ""][side]


def replies(controls, column):
    header, *rows = (re.findall(">([^<]+)</t[hd]>", row) for row in controls.answer.value.split("</tr>")[:-1] or [""])
    return [row[header.index(column)] for row in rows]


def test_each_control_shows_what_the_library_computes():
    (explorer, c), run = opened("laptop"), load("laptop")
    assert np.allclose(drawn(explorer)[:200], run.decoded()) and np.isnan(drawn(explorer)[200:]).all()
    c.play.value = 3
    assert np.allclose(drawn(explorer)[:200], run.decoded(1050)) and "Step 1,050," in title(c)
    c.layer.value, c.token.value = 2, (-3,)
    features = representations(run.model(700), run.prompts, 2, [-3])
    assert np.allclose(drawn(explorer)[:200], probe(features, run.probed.xy).predictions, atol=0.1)
    assert "Step 700 (the nearest step kept), layer 2" in title(c)
    c.view.value, c.solid.value = COMPONENTS, True
    assert np.allclose(np.abs(drawn(explorer)[:200]), np.abs(pca(features)), atol=1e-2)
    c.layer.value, c.token.value = 0, (-1,)
    assert "Every city looks the same" in title(c) and not c.picture.figure["data"]


def test_two_runs_are_compared_on_the_cities_that_they_share():
    (explorer, c), small, large = opened("laptop", "demo"), load("laptop"), load("demo")
    rows = small.world.cities.merge(large.world.cities.reset_index(), on=["name", "x", "y"])["index"]
    assert f"representations {cka(small.representations(), large.representations()[rows]):.3f}" in c.likeness.value
    c.training.value = 4  # where the larger has no weights
    assert "Step 1,400," in title(c) and "Step 700," in title(c, 1) and "not kept" in c.likeness.value
    assert f"have a CKA of {cka(small.decoded(1400), large.decoded(700)[rows]):.3f}" in c.likeness.value
    c.training.value = 20
    c.cities[0].value, c.cities[1].value = small.world.cities["name"][0].upper(), small.world.cities["name"][1]
    truth = round(np.linalg.norm(small.world.xy[0] - small.world.xy[1]))
    assert replies(c, "truth") == [str(truth)] * 2
    assert np.allclose(drawn(explorer, "truth", 1)[:2], small.world.xy[:2])
    assert np.allclose(drawn(explorer, "model", 1)[:2], large.decoded()[rows[:2]])
    c.cities[1].value = "Atlantis 1"
    assert "demo does not know Atlantis 1" in c.answer.value and replies(c, "run") == ["laptop"]
    c.cities[1].value = small.world.cities["name"][1][:-1]
    assert f"Did you mean {small.world.cities['name'][1]}" in c.answer.value and not replies(c, "run")
    c.other.value = ""
    assert not title(c, 1) and "CKA" not in c.likeness.value


def test_atlantis_is_shown_where_the_model_has_it_and_where_it_is():
    (explorer, c), run = opened("atlantis-angle", "laptop"), load("atlantis-angle")
    assert "to a ring" in c.legend.value
    assert np.allclose(drawn(explorer), run.decoded()) and np.allclose(drawn(explorer, "island"), run.world.xy[200:])
    taught, untaught = (np.abs(drawn(explorer, side=side) - run.world.xy)[200:].mean() for side in (0, 1))
    assert taught < untaught and "Over 240" in c.likeness.value
    lines, misses = drawn(explorer, "misses"), np.linalg.norm(run.decoded() - run.world.xy, axis=1)
    assert np.allclose(lines[::3], run.decoded()[200:]) and np.allclose(lines[1::3], run.world.xy[200:])
    assert f"{misses[200:].mean():.0f} grid units for Atlantis, and {misses[:200].mean():.0f} for" in title(c)
    c.solid.value = True
    assert np.array_equal(drawn(explorer, "island")[:, 2], drawn(explorer)[200:, 2])
    c.solid.value, c.run.value, c.other.value = False, "demo", ""
    assert "Atlantis" not in c.legend.value + title(c) and len(c.picture.figure["data"]) == 1


def test_either_side_can_be_clicked_and_what_was_typed_outlasts_a_change_of_run():
    (explorer, c), names = opened("laptop", "demo"), load("demo").world["name"].tolist()
    c.cities[0].value = "sydney"
    explorer.pick(1, names.index("Łódź"))
    assert replies(c, "run") == ["demo"] and "laptop does not know Łódź" in c.answer.value
    c.run.value, c.other.value = "demo", ""
    assert [box.value for box in c.open_boxes] == ["sydney", "Łódź"] and replies(c, "run") == ["demo"]
    explorer.pick(0, names.index("Paris"))
    assert [box.value for box in c.open_boxes] == ["Paris", ""]


def test_the_menu_tells_runs_apart_and_one_whose_model_cannot_be_built_shows_what_it_stored(monkeypatch):
    run = pretrain(plan("smoke", "distance", settings="steps=2 lr=0.02", world="ring"), progress=False)
    finetune(plan_finetuning(run, "distance", settings="steps=3"), progress=False)

    def refuse(self, step=None):
        raise InputError("Its source is not at hand.")

    monkeypatch.setattr(Run, "model", refuse)
    explorer, c = opened(run, run)
    tuned, parent = sorted((label for label, _ in c.run.options if "Ring of" in label), key=len, reverse=True)
    assert explorer.first.run is run  # which may hold the class of its network
    assert "finetune.steps=3" in tuned and "lr=0.02" in parent and re.search(r"20\d\d-\d\d-\d\d", parent)
    c.view.value, c.solid.value, c.training.value = COMPONENTS, True, 0
    assert np.allclose(np.abs(drawn(explorer)[: len(run.world)]), np.abs(pca(run.representations(0))), atol=1e-3)
    assert len(c.layer.options) == len(c.token.options) == 1 and "representations 1.000" in c.likeness.value
    assert "cannot be asked" in c.answer.value and "source is not at hand" in c.answer.value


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
        assert replies(c, "truth")[0].startswith(truth) and "Twin (<i>1)" in c.cities[0].options
    c.solid.value = True
    labels = [label["text"] for label in c.picture.figure["layout"]["scene"]["annotations"]]
    assert set(labels) == {"&lt;script&gt;", "&#36;x&#36;"}
    shown = json.dumps([c.picture.figure, c.titles.value, c.legend.value, c.answer.value])
    assert "&lt;script&gt;" in shown and not any(text in shown for text in ("<script", "$x$", "<i>"))
    c.task.value = "count"
    assert "circlecount(c_" in c.answer.value
    (run.folder / "representations/00000000.safetensors").write_text("damaged")
    c.solid.value, c.training.value = False, 0
    assert "damaged" in title(c)
    with pytest.raises(InputError, match="Did you mean 'laptop'"):
        opened("labtop")


def test_one_click_shows_a_good_and_a_bad_fine_tune_whatever_was_on_show():
    explorer, c = opened("laptop")
    c.layer.value, c.training.value, c.solid.value = 1, 0, True
    c.compare.click()
    for side, run in enumerate(map(load, COMPARISON)):
        assert np.allclose(drawn(explorer, side=side), run.decoded())
    good, bad = (np.nanmean(np.abs(np.diff(drawn(explorer, "misses", side), axis=0))) for side in (0, 1))
    assert 2 * good < bad


def test_a_shipped_model_answers_only_at_the_step_that_is_shown():
    explorer, c = opened("faithful-angle", "faithful-distance")
    c.cities[0].value, c.cities[1].value = "Atlantis 1", load("faithful").world.cities["name"][0]
    c.task.value = "distance"
    islands = {}
    for checkpoint, answers in [(10, True), (0, False), (4, False)]:
        c.training.value = checkpoint
        assert f"Step {100 * checkpoint:,}," in title(c) and bool(replies(c, "model")) == answers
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


class Gru(torch.nn.Module):
    def __init__(self, vocabulary, config):
        super().__init__()
        self.embed, self.out = torch.nn.Embedding(vocabulary, 8), torch.nn.Linear(8, vocabulary)
        self.gru = torch.nn.GRU(8, 8, batch_first=True)

    def forward(self, tokens):
        return self.out(self.gru(self.embed(tokens))[0])


def test_a_network_of_ones_own_is_shown_and_is_asked_only_if_its_class_is_at_hand():
    run = pretrain(plan("smoke", "distance", settings="steps=2", model=Gru), progress=False)
    for given, answers in (run, True), (run.folder.name, False):
        explorer, c = opened(given)
        c.cities[0].value, c.cities[1].value = c.cities[0].options[:2]
        c.view.value = COMPONENTS
        assert np.allclose(np.abs(drawn(explorer)[: len(run.probed)]), np.abs(pca(run.representations(), 2)), atol=1e-3)
        assert " Gru " in title(c) and bool(replies(c, "model")) == answers != ("cannot be asked" in c.answer.value)
        c.layer.value, c.atlantis.value = c.layer.options[0][1], True
        assert np.isfinite(drawn(explorer)[-1]).all() == answers


def test_a_world_that_is_all_atlantis_is_shown():
    world = load("atlantis-angle").world.within("Atlantis")
    explorer, c = opened(pretrain(plan("smoke", "angle", settings="steps=2", world=world), progress=False))
    c.solid.value, c.view.value = True, COMPONENTS
    assert np.isfinite(drawn(explorer)).all()


def test_the_manuals_page_holds_no_widget_for_a_reload_to_look_for():
    assert "widget-view" not in (ROOT / "nbs/guide/explorer.ipynb").read_text("utf-8")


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
    plot, output, run = tab.locator(".js-plotly-plot"), tab.locator(".jp-OutputArea"), load(OPENING)
    expect(output).to_contain_text(end := f"Step {run.config.steps:,},")
    last, boxes = np.zeros(1, bool), tab.locator(".widget-text input:visible")

    def changes(text="", least=500):
        """Wait until the title has some text, and the coloured pixels have changed and are still."""
        nonlocal last
        expect(output).to_contain_text(text)
        before, deadline = None, time.monotonic() + 120
        while time.monotonic() < deadline:
            now = np.ptp(np.asarray(Image.open(io.BytesIO(plot.screenshot())).convert("RGB")), axis=-1) > 60
            still = np.array_equal(now, before) and (now.any() or text == "Step 0,")  # untrained, the map is one dot
            if still and (now.shape != last.shape or (now != last).sum() > least):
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
    assert name in set(run.world["name"])
    tab.mouse.down()
    tab.mouse.up()
    expect(boxes.first).to_have_value(re.compile(re.escape(name)))

    tab.locator(".noUi-handle").press("Home")
    changes("Step 0,")
    tab.locator(".widget-play button").first.click()
    changes(end)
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
    choose("layer", str(layer := run.config.probe_layer % (run.config.layers + 1)))
    changes(f"layer {layer}. Held-out")
    assert np.ptp(np.nonzero(last)[1]) == pytest.approx(wide, rel=0.02)
    tab.set_viewport_size({"width": 1000, "height": 1300})
    changes()
    assert 0.4 * wide < np.ptp(np.nonzero(last)[1]) < 0.8 * wide
    tab.get_by_role("button", name="Compare a good and a bad").click()
    changes("for Atlantis")
    tab.get_by_label("Atlantis", exact=True).uncheck()
    changes("have a CKA of", least=50)
    boxes.first.fill("atlantis 1")
    expect(plot).to_contain_text("Atlantis 1")
    box, (ys, xs) = plot.bounding_box(), np.nonzero(last)
    tab.mouse.move(box["x"] + int(xs.max()) - 3, box["y"] + int(ys[xs.argmax()]), steps=5)  # on the right-hand map
    name = tab.locator(".hovertext tspan.line").first.text_content()
    tab.mouse.down()
    tab.mouse.up()
    expect(boxes.nth(1)).to_have_value(re.compile(re.escape(name)))
    with tab.expect_response(lambda response: response.request.method == "PUT" and "contents" in response.url):
        tab.locator("[data-command='docmanager:save']").click()
    tab.reload()
    expect(plot.locator(".annotation-text", has_text="Atlantis 1")).to_have_count(2)
    assert all(url.startswith(lab.partition("/lab/")[0]) for url in trouble)
    assert not tab.locator(".jp-OutputArea [data-mime-type='application/vnd.jupyter.stderr']").count()
