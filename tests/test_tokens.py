from dataclasses import replace
from itertools import islice

import numpy as np
import pytest
import torch

from worldreps._runs.batches import Batches, to_batch
from worldreps.data import Questions, draw, held_out
from worldreps.editing import move_cities
from worldreps.errors import InputError
from worldreps.job import plan
from worldreps.task import TASKS
from worldreps.tokens import BOS, EOS, PAD, UNKNOWN, Tokenizer, make_tokenizer
from worldreps.world import World, add_atlantis, entities, named_world, real_world

FORMS = [(form, padded) for form in ("paper", "compact", "city") for padded in (False, True)]


def stream(job):
    tokenizer = make_tokenizer(job.config.text, job.world, job.config.pad_answers)
    return tokenizer, Batches(job, tokenizer, torch.device("cpu"))


@pytest.mark.parametrize("task", TASKS.values(), ids=TASKS)
def test_the_papers_tokens_are_its_characters(task):
    world = real_world(200, leading_zeros=True)
    tokenizer, questions = make_tokenizer("paper", world), draw(world, task, 100)
    for row, line in zip(tokenizer.encode(questions)[0], questions.lines()):
        assert row[row != PAD].tolist() == [BOS, *(ord(char) - 29 for char in line), EOS]


@pytest.mark.parametrize(("form", "padded"), FORMS)
@pytest.mark.parametrize("task", TASKS.values(), ids=TASKS)
def test_training_asking_and_probing_see_the_same_prompt(world, task, form, padded):
    """The authors once handled <bos> differently in training and evaluation."""
    tokenizer, questions = make_tokenizer(form, world, padded), draw(world, task, 40)
    tokens, starts = tokenizer.encode(questions)
    assert UNKNOWN not in tokens and (tokens[:, 0] == BOS).all() and BOS not in tokens[:, 1:]
    for rows, cities in questions.by_size():
        asked = tokenizer.prompts(world, task, cities)
        probed = tokenizer.prompts(world, task, cities[:, :1], complete=False)
        assert (starts[rows] == asked.shape[1]).all() and (tokens[rows, : asked.shape[1]] == asked).all()
        assert (tokens[rows, : probed.shape[1]] == probed).all()
        assert tokenizer.vocabulary[probed[0, -1]] == (";" if task.name == "inside" else ",")
    replies = [tokenizer.reply(task, row) for row in tokenizer.answers(task, questions.answers)]
    assert task.score(replies, questions.answers) == (1 if task.labels else 0)


@pytest.mark.parametrize(
    ("padded", "expected"), [(False, ["0", "9", "10", "4025"]), (True, ["0000", "0009", "0010", "4025"])]
)
def test_numbers(world, padded, expected):
    tokenizer, task = make_tokenizer("compact", world, padded), TASKS["distance"]
    assert [tokenizer.reply(task, row) for row in tokenizer.answers(task, np.array([0, 9, 10, 4025]))] == expected


def test_a_reply_that_never_ends_does_not_parse(world):
    tokenizer = make_tokenizer("paper", world)
    assert TASKS["angle"].score([tokenizer.reply(TASKS["angle"], [ord("0") - 29] * 4)], [0]) == 180


def test_a_city_without_a_token_is_refused(world):
    with pytest.raises(InputError, match="no token for city"):
        make_tokenizer("city", world).prompts(add_atlantis(world), TASKS["distance"], np.array([[0, 250]]))


@pytest.mark.parametrize("loss", ["full", "answer"])
def test_the_loss_switch_is_the_right_way_round(loss):
    """The authors once inverted it."""
    job = plan("paper", settings={"loss": loss, "cities": 50, "test_rows": 3})
    tokenizer = make_tokenizer("paper", job.world)
    lines = [line for questions in job.tests for line in questions.lines()]
    for line, tokens, weights in zip(lines, *to_batch(job.tests, tokenizer, job.config, 0), strict=True):
        scored = "".join(tokenizer.vocabulary[token] for token in tokens[weights == 1])
        assert scored == (line if loss == "full" else line.split("=")[1]) + "<eos>"
        assert set(weights.tolist()) == {0, 1}


@pytest.mark.parametrize(("step", "factor"), [(0, 0.5), (14, 0.75), (28, 1), (40, 1)])
def test_later_digits_count_less_at_first(step, factor):
    job = plan("smoke", "distance", settings="digit_weight=0.5")
    weights = to_batch(job.tests, stream(job)[0], job.config, step).weights[0]
    assert weights[weights > 0].tolist() == [1, factor, factor**2, factor**3]


def test_the_training_stream_holds_no_test_question_and_has_one_shape():
    job = plan("smoke", settings="text=city batch=512 curriculum=0.5")
    tokenizer, batches = stream(job)
    seen, shapes = [], set()
    for tokens, _ in islice(batches(0), job.config.steps):
        rows = [
            [int(w[2:]) for w in map(tokenizer.vocabulary.__getitem__, row) if w[:2] == "c_"] for row in tokens.tolist()
        ]
        assert not any(held_out(np.array([r for r in rows if len(r) == n])).any() for n in {*map(len, rows)})
        seen.append(len({city for row in rows for city in row}))
        shapes.add(tokens.shape)
    assert len(shapes) == 1 and seen[0] < 30 and seen[-1] == len(job.world)


def test_rows_made_ahead_are_the_same_rows():
    batches = stream(plan("smoke"))[1]
    for ahead, plain in islice(zip(batches.chunks(2, ahead=True), batches.chunks(2, ahead=False)), 3):
        assert torch.equal(ahead.tokens, plain.tokens) and torch.equal(ahead.weights, plain.weights)


def line(seed):
    return World(entities(a=range(200)), np.random.default_rng(seed).random(200))


@pytest.mark.parametrize(
    ("taught", "other"),
    [
        (real_world(200), real_world(200, seed=1)),
        (real_world(200), real_world(300)),
        (real_world(), real_world(30)),
        (real_world(200), real_world(200, id_digits=5)),
        (real_world(200), named_world("sphere")),
        (named_world("uniform"), named_world("clusters")),
        (named_world("ring"), named_world("uniform")),
        (line(0), line(1)),  # the same IDs and names
    ],
)
def test_questions_about_another_world_are_refused(taught, other):
    tokenizer, task, rows = make_tokenizer("compact", taught), TASKS["distance"], np.array([[0, 1]])
    with pytest.raises(InputError, match="model's own world"):
        tokenizer.encode(Questions(other, task, rows, np.array([5])))
    with pytest.raises(InputError, match="model's own world"):
        tokenizer.prompts(other, task, rows)


@pytest.mark.parametrize("taught", [real_world(200), named_world("uniform")])
def test_questions_about_an_edit_of_the_world_are_written_as_ever(taught):
    tokenizer, grown = make_tokenizer("compact", taught), add_atlantis(taught, 900)
    unchecked = Tokenizer(tokenizer.form, tokenizer.vocabulary)
    renamed = replace(taught, entities=taught.entities.assign(name="a"))
    moved = move_cities(taught, np.abs(taught["lon"]) < 170, east=5)
    for world in taught.subset([3, 9]), grown, grown.within("Atlantis"), moved, renamed:
        questions = draw(world, TASKS["distance"], 5, split="any")
        assert (tokenizer.encode(questions)[0] == unchecked.encode(questions)[0]).all()
    assert tokenizer == unchecked
