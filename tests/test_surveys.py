"""The five further tasks: against plain Python, through every form of text, and wherever the seven are used."""

import math
import re
from fractions import Fraction

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from test_tokens import FORMS, stream

from worldreps.data import draw, held_out
from worldreps.errors import InputError
from worldreps.intervention import answers_if_moved, patch
from worldreps.job import plan
from worldreps.pretraining import ask, pretrain
from worldreps.report import write_report
from worldreps.task import SURVEYS
from worldreps.tokens import BOS, EOS, PAD, UNKNOWN, make_tokenizer
from worldreps.world import Plane

EACH = pytest.mark.parametrize("task", SURVEYS.values(), ids=SURVEYS)
GRAMMAR = {
    "count": r"circlecount\(C,r=\d+\)=\d+",
    "nearest": r"nearest\(C,[1-5]\)=C(,C)*",
    "center": r"center\(C(,C)*;in=(TRUE|FALSE)\)=C",
    "walk": r"rw\(\d+,\d+\)=C(,C)*",
    "ring": r"randring\(C,r=\d+,R=\d+,n=[1-5]\)=C(,C)*",
}


def lattice(seed):
    """Thirty cities with many ties, and some at one point."""
    rng = np.random.default_rng(seed)
    x, y = 50 * rng.integers(-4, 5, (2, 30))
    return Plane(pd.DataFrame({"id": 1000 + rng.permutation(30), "x": x, "y": y}))


def is_true(line, world):
    """Whether a line is true, from its text alone."""
    places = {world.label(row): tuple(point) for row, point in enumerate(world.xy.tolist())}
    asked, _, answer = line.rpartition("=")
    named, listed = re.findall(r"c_\d+", asked), answer.split(",")
    numbers = [int(number) for number in re.findall(r"(?<=[(,=])\d+", asked)]
    if not (answer.isdigit() or set(listed) <= set(places)):
        return False
    if asked.startswith("rw"):
        steps = [a != b and math.dist(places[a], places[b]) <= numbers[0] for a, b in zip(listed, listed[1:])]
        return len(listed) == numbers[1] and all(steps)
    centre = [Fraction(sum(axis), len(named)) for axis in zip(*map(places.get, named))]
    squares = {city: (x - centre[0]) ** 2 + (y - centre[1]) ** 2 for city, (x, y) in places.items()}
    ranked = sorted(places, key=lambda city: (squares[city], city))
    if asked.startswith("center"):
        return answer == next(city for city in ranked if city in named or "FALSE" in asked)
    ranked.remove(named[0])
    if asked.startswith("nearest"):
        return listed == ranked[: numbers[0]]
    if asked.startswith("circlecount"):
        return int(answer) == sum(squares[city] <= numbers[0] ** 2 for city in ranked)
    ring = {city for city in ranked if numbers[0] ** 2 <= squares[city] <= numbers[1] ** 2}
    return len(listed) == len(set(listed) & ring) == numbers[2]


@EACH
@settings(max_examples=8)
@given(seed=st.integers(0, 10**6))
def test_every_line_is_true_and_a_spoilt_reply_is_scored_as_plain_python_scores_it(task, seed):
    world, rng = lattice(seed), np.random.default_rng(seed)
    questions = draw(world, task, 30, seed, "any")
    for number, line in enumerate(questions.lines()):
        assert re.fullmatch(GRAMMAR[task.name].replace("C", r"c_\d{4}"), line) and is_true(line, world)
        if task.listed:
            asked, _, answer = line.rpartition("=")
            listed = answer.split(",")
            listed[rng.integers(len(listed))] = f"c_{rng.integers(1000, 1032)}"
            for reply in ",".join(listed), ",".join(listed[1:]), f"{answer},{listed[0]}", f"{answer}…":
                assert questions.subset([number]).score([reply]) == is_true(f"{asked}={reply}", world)


@EACH
@pytest.mark.parametrize(("form", "padded"), FORMS)
def test_tokens_read_back_and_have_one_width(world, task, form, padded):
    tokenizer, questions = make_tokenizer(form, world, padded, [task]), draw(world, task, 40)
    tokens, starts = tokenizer.encode(questions)
    assert UNKNOWN not in tokens and tokens.shape[1] == tokenizer.encode(questions.subset(slice(0)))[0].shape[1]
    replies = [tokenizer.reply(task, row[row != PAD][start:]) for row, start in zip(tokens, starts)]
    assert questions.score(replies) == task.is_accuracy
    if form == "paper" and not padded:
        for row, line in zip(tokens, questions.lines()):
            assert row[row != PAD].tolist() == [BOS, *(ord(char) - 29 for char in line), EOS]
    if not task.hidden:
        probed = tokenizer.prompts(world, task, questions.cities[:, :1], complete=False)[:, :-1]
        assert (tokens[:, : probed.shape[1]] == probed).all()


def test_a_curriculum_names_few_cities_but_counts_them_all():
    job = plan("smoke", "count", settings="text=paper pad_answers=false steps=100000")
    tokenizer, batches = stream(job)
    rows = next(batches(0)).tokens.tolist()
    lines = ["".join(tokenizer.vocabulary[token] for token in row if token > EOS) for row in rows]
    ids = np.array([[int(line[14:18])] for line in lines])
    assert len(np.unique(ids)) <= 12 and not held_out(ids).any() and all(is_true(line, job.world) for line in lines)


def test_they_train_report_and_can_be_patched(tmp_path):
    job = plan("smoke", ["angle", *SURVEYS], settings="steps=4 test_rows=5 checkpoints=1")
    run = pretrain(job, progress=False)
    assert list(run.metrics["scores"]) == list(run.metrics["baselines"]) == ["angle", *SURVEYS]
    assert run.record["attempts"][0]["path"] in ("fused", "tree") and "randring(" in write_report(run).read_text()
    model, (_, _, nearest, _, walk, _) = run.model(), job.tests
    replies = ask(model, run.tokenizer, nearest)
    assert patch(model, run.tokenizer, nearest, nearest.cities[:, 0], 1) == replies
    tokens, starts = run.tokenizer.encode(nearest)
    plainly = model.generate(torch.tensor(tokens[:1, : starts[0]]), 25)
    assert run.tokenizer.reply(nearest.task, plainly[0].tolist()) == replies[0]
    with pytest.raises(InputError, match="names no city"):
        patch(model, run.tokenizer, walk, walk.cities[:, 0], 1)


def test_a_city_moved_out_to_sea_has_no_neighbours(world):
    questions = draw(world, SURVEYS["count"], 20)
    assert questions.answers.any() and (answers_if_moved(questions, [0, 0]) == questions.answers).all()
    assert not answers_if_moved(questions, [0, 5000]).any()


def test_a_world_with_no_walk_is_refused():
    apart = Plane(pd.DataFrame({"id": range(1000, 1006), "x": range(0, 3600, 600), "y": 0}))
    with pytest.raises(InputError, match="no walk question that has an answer"):
        draw(apart, SURVEYS["walk"], 1, split="any")
