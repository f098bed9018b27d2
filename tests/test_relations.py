"""Tasks whose answer is an entity, and worlds of triples."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from worldreps.data import all_facts, all_pairs, draw, held_out
from worldreps.errors import InputError
from worldreps.job import plan
from worldreps.pretraining import ask, pretrain
from worldreps.report import write_report
from worldreps.store import list_runs
from worldreps.task import define_task, get_tasks
from worldreps.tokens import make_tokenizer
from worldreps.world import World, as_data, entities, from_data, from_triples, read_triples

PEOPLE = np.arange(200)
FAMILY = World(entities(mother=(PEOPLE - 1) // 2), latent=np.log2(PEOPLE + 1).astype(int))


@define_task(entities=1, answer="entity")
def mother(world, rows):
    return [m if m >= 0 else None for m in world["mother"][rows[:, 0]]]


@define_task(entities=1, answer="entity")
def grandmother(world, rows):
    return [(row - 3) // 4 if row > 2 else None for row in rows[:, 0]]


def heads(questions):
    return set(questions.cities[:, 0].tolist())


def test_facts_are_held_out_task_by_task_and_those_with_no_answer_are_never_asked():
    train, test = (draw(FAMILY, mother, 5000, split=split) for split in ("train", "test"))
    assert not heads(train) & heads(test) and heads(train) | heads(test) == set(range(1, 200))
    assert heads(train) == heads(all_facts(FAMILY, mother)) and (train.answers == (train.cities - 1) // 2).all()
    assert len(heads(test) & heads(all_facts(FAMILY, grandmother))) > 0.7 * len(heads(test))


def test_a_question_about_two_entities_is_still_held_out_by_its_set():
    shared = define_task(entities=2, answer="entity", name="shared")(
        lambda world, rows: [a if a == b else None for a, b in world["mother"][rows]]
    )
    assert len(all_pairs(FAMILY, shared, "any")) == 2 * 99
    assert held_out(FAMILY.ids[draw(FAMILY, shared, 20, split="test").cities]).all()


@pytest.mark.parametrize("form", ["paper", "compact", "city"])
def test_an_entity_is_written_as_its_id_and_scored_by_accuracy(form):
    questions, tokenizer = draw(FAMILY, mother, 10), make_tokenizer(form, FAMILY, True, [mother])
    replies = [tokenizer.reply(mother, row[start:]) for row, start in zip(*tokenizer.encode(questions))]
    assert replies == [f"c_{FAMILY.ids[(row - 1) // 2]}" for row in questions.cities[:, 0]]
    assert questions.score(replies) == 1 and questions.score(["7", *replies[1:]]) == 0.9


def test_such_a_task_is_trained_and_is_known_again_in_its_stored_run():
    job = plan("smoke", [mother, grandmother], settings="steps=2 checkpoints=1", world=FAMILY)
    run = pretrain(job, progress=False)
    assert run.task("mother", [mother]) is mother and run.task("mother").is_accuracy
    assert job.tests[1].score(ask(run.model(), run.tokenizer, job.tests[1])) == run.metrics["scores"]["mother"]


names = st.sampled_from(["a", "b", "NA", "7", "=1+1", "x, y", "é"])


@given(st.sets(st.tuples(names, st.sampled_from(["likes", "knows"]), names), min_size=1))
@settings(max_examples=20, derandomize=True, deadline=None)
def test_a_stored_world_accepts_just_the_triples_that_it_was_made_from(triples):
    made = from_triples(list(triples))
    world = from_data(json.loads(json.dumps(as_data(made))))
    assert world.fingerprint() == made.fingerprint() and world.latent.shape == (len(world), 0)
    name, accepted, drawn = world["name"], set(), set()
    for task in get_tasks("all", world):
        for row in range(len(facts := all_facts(world, task, "any"))):
            right = [tail for tail in range(len(world)) if facts.subset([row]).score([world.label(tail)])]
            accepted |= {(name[facts.cities[row, 0]], task.name, name[tail]) for tail in right}
        asked = draw(world, task, 500, split="any")
        drawn |= {(head, task.name, tail) for head, tail in name[np.hstack([asked.cities, asked.answers])]}
    assert accepted == drawn == triples


def test_a_world_of_triples_may_be_read_cut_and_grown(tmp_path):
    table = pd.DataFrame({"tail": PEOPLE + 1, "note": "", "head": PEOPLE, "relation": "comes before"})
    table.to_excel(tmp_path / "facts.xlsx", index=False, startrow=1)
    world = read_triples(tmp_path / "facts.xlsx")
    (task,) = get_tasks("all", world)
    assert task.name == "comes_before" and len(all_facts(world, task, "any")) == 200
    assert len(all_facts(world.subset(world["name"] != "50"), task, "any")) == 198
    grown = world + World(entities(**{"name": ["new"], "relation comes_before": ["0"]}))
    assert grown["name"][task.answer(grown, np.array([[201]]))].item() == "0"


def answering(value):
    return draw(FAMILY, define_task(entities=1, answer="entity", name="a")(lambda _, rows: [value] * len(rows)), 1)


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        (lambda: answering(-1), "or None where"),
        (lambda: answering(200), "from 0 to 199"),
        (lambda: answering(0.5), "rows of the world"),
        (lambda: answering(None), "give no a question"),
        (lambda: define_task(entities=1, answer="entity", worst=9)(len), "either `worst`"),
        (lambda: define_task(cities=1, answer="entity"), "entities=1"),
        (lambda: define_task(entities=1, answer="entities"), "entities=1"),
        (lambda: mother.score(["c_1234"], [[1]]), "their questions' `score`"),
        (lambda: from_triples([]), "one or more"),
        (lambda: from_triples([("a", "b", None)]), "none of those empty"),
        (lambda: from_triples([("a", "is a", "b"), ("a", "is_a", "c")]), "only in punctuation"),
        (lambda: get_tasks("all", from_triples([("a", "2nd", "b")])), "cannot be a task's name"),
    ],
)
def test_a_mistake_is_named(mistake, cause):
    with pytest.raises(InputError, match=cause):
        mistake()


@pytest.mark.parametrize(
    ("text", "cause"), [("a,b,c\n", "no header"), ("head,relation,tail\nParis, Texas,in,USA\n", "line 2")]
)
def test_a_mistaken_file_is_refused(text, cause, tmp_path):
    (tmp_path / "facts.csv").write_text(text)
    with pytest.raises(InputError, match=cause):
        read_triples(tmp_path / "facts.csv")


def test_a_file_is_read_in_the_encoding_that_is_named(tmp_path):
    (tmp_path / "facts.csv").write_text("head,relation,tail\nŁódź,in,Polska\n", "cp1250")
    assert read_triples(tmp_path / "facts.csv", encoding="cp1250")["name"].tolist() == ["Polska", "Łódź"]


def test_a_file_of_triples_is_trained_reported_and_listed_with_no_map(tmp_path, no_panels):
    (tmp_path / "facts.csv").write_text("head,relation,tail\n" + "".join(f"p{n},next,p{n + 1}\n" for n in range(60)))
    run = pretrain(plan("smoke", settings="steps=4", world=tmp_path / "facts.csv"), progress=False)
    assert run.tasks == ["next"] and run.metrics["probe_r2"] is None and set(run.metrics["recall"]) == {"next"}
    for _ in range(2):  # the second must know the first's files for its own
        page = write_report(run, tmp_path / "out").read_text("utf-8")
    assert "no map to read" in page and "R²" not in page and "next" in repr(run) and len(list_runs()) == 1
