"""One number for what each part of the code computes, from a tiny run in float64.

The code may be released under the same run names only while these numbers stay as they are. They can miss an edit, so
they never name a run: they only guard us, when we renew data/released.json.
"""

import io
import tempfile
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import redirect_stderr
from functools import partial
from importlib import import_module
from itertools import count
from typing import Any, cast

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from worldreps._runs.batches import Batches
from worldreps._runs.readings import read_map
from worldreps._runs.stored import Stored
from worldreps.boolean.physics import PHYSICS, film
from worldreps.config import BaseRecipe
from worldreps.experiment import carry_out
from worldreps.finetuning import finetune, plan_finetuning
from worldreps.job import plan
from worldreps.language_models import tiny_model
from worldreps.model import Architecture, Decoder
from worldreps.pretraining import pretrain
from worldreps.tokens import make_tokenizer
from worldreps.training import Stepper, train
from worldreps.training._fast import in_float64
from worldreps.training._loss import Batch, plain_loss
from worldreps.training._optimizers import cosine, make_optimizers, rate


def _summary(arrays: Iterator[Any]) -> float:
    flat = [np.asarray(x.detach() if isinstance(x, Tensor) else x, np.float64).ravel() for x in arrays]
    numbers = np.nan_to_num(np.arcsinh(np.concatenate(flat)), nan=0.5, posinf=50, neginf=-50)
    return float(numbers @ np.cos(np.arange(len(numbers)) * 0.7))


def _waves(*shape: int, phase: float = 0) -> Tensor:
    """Irregular numbers that need no random generator."""
    return torch.arange(1, np.prod(shape) + 1.0).square().mul(0.37).add(phase).sin().view(shape)


def _filled(model: nn.Module) -> nn.Module:
    """The model with weights that depend on their names alone, so that its initialisation does not matter."""
    for name, weight in model.named_parameters():
        weight.data = 0.3 * _waves(*weight.shape, phase=zlib.crc32(name.encode()) % 100)
    return model.eval()


def _outcome(run: Stored) -> Iterator[Any]:
    """All that a run measured, but for the time, and its last weights."""
    yield _untimed(run.curves)
    yield list(run.metrics.get("baselines", {}).values())
    yield from (weight for _, weight in sorted(run.arrays("weights").items()))


def _untimed(table: pd.DataFrame) -> pd.DataFrame:
    """Without the time, or what the probe read, which has a rehearsal of its own."""
    left_out = ["seconds", "cpu_seconds", "probe_r2", "probe_error", "new_error", "error"]
    return table.drop(columns=left_out, errors="ignore").select_dtypes("number").sort_index(axis=1)


def _recipe(**settings: Any) -> BaseRecipe:
    return BaseRecipe(**settings)


def _toy() -> nn.Module:
    parts = {"embedding": nn.Linear(4, 4), "blocks": nn.Linear(4, 4), "head": nn.Linear(4, 4)}
    return _filled(nn.ModuleDict(parts))


def _optimiser(name: Any, runs: str) -> Iterator[Any]:
    model, recipe = _toy(), _recipe(optimizer=name, lr=0.01, embedding_lr=2, weight_decay=0.1)
    optimizers = make_optimizers(model, recipe)
    for step in range(45):
        for number, weight in enumerate(model.parameters()):
            weight.grad = _waves(*weight.shape, phase=step**2 + number) * _waves(*weight.shape, phase=step) / 1000
        for optimizer in optimizers:
            optimizer.step()
    yield from model.parameters()
    for long in recipe, _recipe(decay=0.6, warmup=1000):
        steps = np.geomspace(1, long.steps - 1, 60).astype(int).tolist()
        yield [[rate(step, long), cosine(step, long, 0.1)] for step in steps]


def _loop(runs: str) -> Iterator[Any]:
    def loss(model: nn.ModuleDict, x: Tensor) -> Tensor:
        return (model["head"](model["blocks"](model["embedding"](x)).tanh()) - x).square().sum()

    def batches(start: int) -> Iterator[Tensor]:
        return (_waves(3, 4, phase=step) / (1 + step % 7) for step in count(start))

    model, recipe = _toy(), _recipe(steps=120, lr=0.01, warmup=5, checkpoints=3)
    yield _untimed(train(model, loss, batches, recipe, None, progress=False))
    stepper = Stepper(model, loss, _recipe(lr=0.01))
    yield [stepper(step, next(batches(step))).item() for step in (0, 100, 1000, 10_000, 100_000, 300_000)]
    yield from model.parameters()


_TINY = "cities=24 layers=2 width=8 heads=2 mlp=8 steps=3 batch=14 warmup=1 lr=0.01 checkpoints=1 test_rows=4 "
_PLAIN = "device=cpu tree=false "
_EASED = "text=compact loss=answer pad_answers=true curriculum=0.5 digit_weight=0.2 "


def _decoder(runs: str) -> Iterator[Any]:
    yield _filled(Decoder(Architecture(20, 6, 32, 4, 24, 100)))(torch.arange(120).view(2, 60) ** 2 % 19)
    for positions in "learned", "none":
        variant = Architecture(20, 1, 8, 2, 8, positions=positions, norm="layer", feed_forward="plain")
        yield cast(Decoder, _filled(Decoder(variant))).run_with_cache(torch.arange(12).view(2, 6))[0]


def _loss(runs: str) -> Iterator[Any]:
    model: Any = _filled(Decoder(Architecture(20, 1, 8, 2, 8)))
    loss = plain_loss(model, Batch(torch.arange(120).view(4, 30) ** 2 % 19, _waves(4, 30).relu()))
    yield from (loss, 1000 * torch.autograd.grad(loss, [model.embedding.weight])[0])  # or a small edit would not show


def _batches(runs: str) -> Iterator[Any]:
    forms = {"all": "", "area": _EASED, "count,nearest": "text=city", "angle": "sampling=regional"}
    for tasks, form in (forms | {"compass": "sampling=cross-regional"}).items():
        job = plan("paper", tasks, 0, f"cities=60 test_rows=1 batch=128 {form}", "clusters")
        tokenizer = make_tokenizer(job.config.text, job.world, job.config.pad_answers, job.tasks)
        for step in (0, 100_000, 300_000) if job.config.curriculum else (40,):
            yield from (part[:16] for part in next(Batches(job, tokenizer, torch.device("cpu"))(step)))


def _pretraining(runs: str) -> Iterator[Any]:
    for tasks, form in [("all", _EASED), ("distance", ""), ("compass", "text=city loss=answer")]:
        yield from _outcome(pretrain(plan("paper", tasks, 0, _TINY + _PLAIN + form, "uniform"), runs, progress=False))


def _finetuning(runs: str) -> Iterator[Any]:
    parent = plan("paper", "distance,compass", 0, _TINY + _PLAIN + "text=city", "uniform")
    usual = "steps=3 batch=8 warmup=1 lr=0.01 checkpoints=1 test_rows=4 new_cities=4 rows=10 elicitation=2 "
    for changes in "", "scattered=true second_stage=2 blocks=1 rehearsal=4 subspace=1", "several_new=true":
        yield from _outcome(finetune(plan_finetuning(parent, "distance", 0, usual + changes), runs, progress=False))


def _probe(runs: str) -> Iterator[Any]:
    """If this must change, raise "probe" in data/released.json, so that stored runs are measured again."""
    for rows, features in (60, 5), (25, 20), (20, 40):
        x, noise = _waves(rows, features).numpy(), _waves(rows, 2, phase=1).numpy()
        decoded, numbers = read_map(x, x[:, :2] * [1, 100] + noise / 2, np.arange(rows) < 3)
        yield from (decoded, list(numbers.values()))


_BRIEF = "steps=3 batch=4 warmup=1 lr=0.01 checkpoints=1 device=cpu "
_SYMBOLIC = _BRIEF + "layers=2 width=8 heads=2 mlp=8 shortest=4 longest=7 longest_test=8 test_rows=10 "


def _symbolic_jobs() -> Iterator[Any]:
    from worldreps._studies.symbolic_worlds import get_world
    from worldreps.symbolic.runs import plan

    lessons = " ".join(f"finetune.{each}" for each in f"{_BRIEF} test_rows=10 validation=4".split())
    for model in "transformer", "mlp":
        yield plan(get_world("permutations"), "paper", "des,fix", 0, f"{_SYMBOLIC} model={model} {lessons}")


def _symbolic_model(runs: str) -> Iterator[Any]:
    from worldreps.symbolic.config import Config
    from worldreps.symbolic.model import Network

    for config in (Config.model_validate({"model": model, "width": 16, "mlp": 8}) for model in ("transformer", "mlp")):
        yield _filled(Network(config, 20))(torch.arange(60).view(2, 30) ** 2 % 19)


def _symbolic(runs: str) -> Iterator[Any]:
    from worldreps.symbolic.runs import pretrain

    for job in _symbolic_jobs():
        yield from _outcome(pretrain(job, runs, progress=False))


def _few_shot(runs: str) -> Iterator[Any]:
    from worldreps.symbolic._learning import Lesson
    from worldreps.symbolic.model import Network

    job = next(_symbolic_jobs())
    lesson, seen = Lesson(job.world, job.config, job.lessons, "des", 0), list[Tensor]()
    model: Any = _filled(Network(job.config, 200))
    model.register_forward_hook(lambda module, given, logits: seen.append(logits.detach().sum()))
    yield from (_untimed(pd.DataFrame([lesson.teach(model, 0.01)])), *seen)


_EXPERIMENTS = {  # where each is, the settings of its rehearsals, and what its network is shown
    "evidence": (
        "evidence.runs.EvidenceJob",
        [
            f"width=8 heads=2 duration=4 tasks=4 features=4 {changes}"
            for changes in (
                "alpha=0.5",
                "network=non-leaky activation=tanh family=bound noise=autocorrelated sigma=5",
                "network=lstm family=interleaved noise=anisotropic encoder=squares gain=1",
                "network=transformer family=cued noise=gumbel correlation=0.5",
                "latents=3 noise=encoded encoder=none",
            )
        ],
        lambda pair: pair["blocks"](_waves(2, 5, pair["world"].channels)),
    ),
    "identification": (
        "boolean.identification.IDENTIFICATION",
        [f"latents=4 seen=6 tasks=3 width=8 head_width=4 law={law}" for law in ("low-degree", "uniform")],
        lambda model: model(_waves(3, 6)),
    ),
    "polynomial": (
        "boolean.polynomial.POLYNOMIAL",
        [f"curves=2 width=8 curve={curve}" for curve in ("linear", "cubic", "kink", "sine")],
        lambda model: model(_waves(5)),
    ),
    "physics": (
        "boolean.physics.PHYSICS",
        [f"pixels=0 layers=1 width=4 heads=1 mlp=8 {more}" for more in ("", "motion=collision layer_norm=false")],
        lambda model: model(_waves(2, 9, model.inward.in_features)),
    ),
}


def _experiment(name: str, trained: bool, runs: str) -> Iterator[Any]:
    where, variants, outputs = _EXPERIMENTS[name]
    module, _, attribute = where.rpartition(".")
    experiment = getattr(import_module(f"worldreps.{module}"), attribute)
    for settings in (_BRIEF + variant for variant in variants):
        if trained:
            yield from _outcome(carry_out(experiment.plan("paper", 0, settings), runs, progress=False))
        else:
            yield outputs(_filled(experiment.plan("paper", 0, settings).start()))


def _frames(runs: str) -> Iterator[Any]:
    for motion in "parabolic", "collision":
        yield (frames := film(motion, 6, 2, torch.Generator().manual_seed(0)))
        yield _filled(PHYSICS.plan("smoke", 0, "pixels=6").start()).roll_out(frames)


def _sentences(runs: str) -> Iterator[Any]:
    """What a language model is given. Its loss is in float32, so its own tests check that against `transformers`."""
    job = plan("smoke", "distance,compass,inside", 0, "cities=30 test_rows=4", model=tiny_model())
    yield from (part for test in job.tests for part in job.tokenizer.encode(test))


PARTS: Mapping[str, tuple[Callable[[str], Iterator[Any]], float]] = {
    "optimiser.adamw": (partial(_optimiser, "adamw"), 0.187938051),
    "optimiser.muon": (partial(_optimiser, "muon"), 0.182740734),
    "optimiser.soap": (partial(_optimiser, "soap"), 0.192196957),
    "loop.shared": (_loop, -7.752086253),
    "model.cities": (_decoder, 1.594139877),
    "loss.cities": (_loss, -12.414730420),
    "batches.cities": (_batches, 85.955188226),
    "training.cities": (_pretraining, 3.312185649),
    "finetuning.cities": (_finetuning, 27.405525292),
    "probe": (_probe, -50.248502361),
    "model.symbolic": (_symbolic_model, -1.228576486),
    "training.symbolic": (_symbolic, 5.310709604),
    "finetuning.symbolic": (_few_shot, -5.846152607),
    "model.evidence": (partial(_experiment, "evidence", False), 0.906066927),
    "training.evidence": (partial(_experiment, "evidence", True), 24.814364685),
    "model.identification": (partial(_experiment, "identification", False), 0.052019257),
    "training.identification": (partial(_experiment, "identification", True), -17.403918016),
    "model.polynomial": (partial(_experiment, "polynomial", False), 1.268959931),
    "training.polynomial": (partial(_experiment, "polynomial", True), -1.555860886),
    "model.physics": (partial(_experiment, "physics", False), 4.268150012),
    "training.physics": (partial(_experiment, "physics", True), 5.801618729),
    "batches.physics": (_frames, -11.929946940),
    "batches.language": (_sentences, 6.820482942),
}


def rehearse(part: str) -> float:
    """The number that sums up what a part computes. It prints nothing, and leaves the random generator as it was."""
    with (
        tempfile.TemporaryDirectory() as runs,
        redirect_stderr(io.StringIO()),
        warnings.catch_warnings(action="ignore"),
        torch.random.fork_rng([]),
        torch.inference_mode(False),
        torch.enable_grad(),
        in_float64(),
    ):
        torch.default_generator.manual_seed(0)
        return _summary(PARTS[part][0](runs))
