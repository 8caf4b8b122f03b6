"""A resumed run ends where one plain, uninterrupted process does."""

import collections
import functools
import itertools
import random

import numpy
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from tests.engines.checkpoint.training import (
    Model,
    Training,
    adam,
    assert_equal,
    engine_named,
    plain,
    refusal,
    resume,
    rewrite_manifest,
    train_and_save,
)
from tests.engines.conformance.harness import ENGINES, Block, Net, assert_close, mse, sgd


@pytest.mark.parametrize("saver", ["single", *ENGINES])
def test_every_engine_resumes_every_other_on_another_number_of_ranks(ranks, tmp_path, saver):
    if saver == "single":
        train_and_save(saver, tmp_path)
    else:
        ranks(2).run(train_and_save, saver, tmp_path)
    expected = plain(4).state()
    for name in ENGINES:
        assert_close(ranks(3).run(resume, name, tmp_path)[0], expected)
    for name in {"single", saver}:
        assert_close(resume(name, tmp_path), expected)


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("name", ENGINES)
def test_a_checkpoint_moves_between_gpu_and_cpu(ranks, tmp_path, name):
    expected, cuda = plain(4).state(), {"device": "cuda:0"}
    ranks(2).run(train_and_save, name, tmp_path, options=cuda)
    assert_close(resume("single", tmp_path), expected, 1e-3)
    train_and_save("single", tmp_path)
    assert_close(ranks(2).run(resume, name, tmp_path, options=cuda)[0], expected, 1e-3)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("pipeline", {"chunks": 2}),
        ("ddp", {"tensor_parallel": {"size": 2, "plan": {"*.up": "colwise", "*.down": "rowwise"}}}),
    ],
    ids=["pipeline", "tensor"],
)
def test_a_model_split_by_layer_or_within_layers_saves_and_resumes(ranks, tmp_path, name, options):
    def script(name, options, start, stop):
        with engine_named(name, **options) as engine:
            torch.manual_seed(start)
            blocks = [Block() for _ in range(4)]
            for block in blocks:
                block.up, block.down = nn.Linear(13, 8), nn.Linear(8, 13)
            blocks[3].norm.weight = blocks[0].norm.weight
            blocks[2].register_buffer("count", torch.tensor(start + 5))
            model = nn.Sequential(*blocks)
            model, optimizer = engine.prepare(model, adam(list(model.parameters())))
            objects = {"model": model, "optimizer": optimizer, "average": engine.average_weights(model, 0.5)}
            if start:
                engine.load(tmp_path / str(start), **objects)
            for step in range(start, stop):
                x = torch.randn(4, 13, generator=torch.Generator().manual_seed(step))
                engine.forward_backward(model, x, -x, mse)
                engine.step(optimizer)
                engine.zero_grad(optimizer)
                objects["average"].update()
            engine.save(tmp_path / str(stop), **objects)
            return engine.full_state_dict(model), objects["average"].full_state_dict()

    ranks(2).run(script, name, options, 0, 1)
    script("single", {}, 1, 2)
    assert_close(ranks(2).run(script, name, options, 2, 4)[0], script("single", {}, 0, 4), 1e-5)


def test_hybrid_sharding_writes_each_element_once(ranks, tmp_path):
    ranks(2).run(train_and_save, "fsdp", tmp_path / "hybrid", options={"sharding": "hybrid", "shard_size": 1})
    ranks(2).run(train_and_save, "ddp", tmp_path / "ddp")
    sizes = [
        sum(file.stat().st_size for file in (tmp_path / name).glob("*.bin")) for name in ("hybrid", "ddp")
    ]
    assert sizes[0] == pytest.approx(sizes[1], abs=6000)  # one rank's random state
    assert_close(resume("single", tmp_path / "hybrid"), plain(4).state())


@pytest.mark.parametrize("name", ENGINES)
def test_saving_before_the_first_step_changes_nothing_and_rewinds_a_trained_run(ranks, tmp_path, name):
    def script():
        with engine_named(name) as engine:
            training = Training(engine)
            engine.save(tmp_path, **training.objects)
            first = training.train(2).state()
            engine.load(tmp_path, **training.objects)
            assert not any(training.optimizer.state.values())
            return first, training.train(2).state()

    first, again = ranks(2).run(script)[0]
    assert_close(first, plain(2).state())
    assert_equal(again, first)


class Keeper(torch.optim.Optimizer):
    """Keeps state that torch's own `load_state_dict` would cast or garble."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05})

    @torch.no_grad()
    def step(self, closure=None):
        if closure is not None:
            with torch.enable_grad():
                closure()
        for group in self.param_groups:
            for parameter in (p for p in group["params"] if p.grad is not None):
                state = self.state[parameter]
                assert state.setdefault("mode", "signs") == "signs"
                state["votes"] = state.get("votes", 0) + (parameter.grad > 1e-3).long()
                state["norms"] = [*state.get("norms", []), parameter.grad.norm().double()]
                assert (state["votes"].dtype, state["norms"][0].dtype) == (torch.int64, torch.float64)
                parameter -= group["lr"] * parameter.grad * (1 + state["votes"]) / (1 + sum(state["norms"]))


class Contiguous(Model):
    def __init__(self):
        super().__init__()
        self.to(memory_format=torch.contiguous_format)


@pytest.mark.parametrize(
    ("optimizer", "saver", "loader"),
    [
        (functools.partial(torch.optim.Adafactor, lr=0.02), "sharded_ddp", "oss"),
        (functools.partial(torch.optim.LBFGS, lr=0.1, max_iter=2), "ddp", "ddp"),
        (functools.partial(torch.optim.NAdam, lr=0.02, eps=1e-2), "fsdp", "sharded_ddp"),
        (functools.partial(torch.optim.Adagrad, lr=0.02, eps=1e-2), "oss", "fsdp"),
        (Keeper, "oss", "sharded_ddp"),
    ],
    ids=["Adafactor", "LBFGS", "NAdam", "Adagrad", "own"],
)
def test_optimizer_state_of_any_shape_and_type_resumes(ranks, tmp_path, optimizer, saver, loader):
    settings = {"optimizer": optimizer, "model": Contiguous}
    ranks(2).run(train_and_save, saver, tmp_path, **settings)
    resumed = ranks(3).run(resume, loader, tmp_path, **settings)[0]
    assert_close(resumed["model"], plain(4, **settings).state()["model"], 1e-5)


def test_state_follows_the_parameter_when_an_optimizer_lists_them_in_another_order(ranks, tmp_path):
    ranks(2).run(train_and_save, "fsdp", tmp_path, optimizer=sgd)
    resumed = resume("single", tmp_path, optimizer=lambda parameters: sgd(parameters[::-1]))
    assert_close(resumed["model"], plain(4, optimizer=sgd).state()["model"])


@pytest.mark.parametrize("name", ["sharded_ddp", "fsdp"])
def test_dropout_shuffling_and_the_loss_scale_go_on_bit_for_bit(ranks, tmp_path, name):
    def script(seed, stop, total=7):
        scaler = {"init_scale": 64.0, "growth_interval": 3}
        with engine_named(name, precision="fp16", scaler=scaler) as engine:
            for seed_with in (torch.manual_seed, random.seed, numpy.random.seed):
                seed_with(10 * seed + engine.rank)
            model = nn.Sequential(nn.Dropout(0.3), Net())
            model, optimizer = engine.prepare(model, sgd(model.parameters()))
            rows = torch.randn(20, 12, generator=torch.Generator().manual_seed(0))
            loader = engine.prepare_loader(DataLoader(TensorDataset(*rows.split([7, 5], 1)), 2, shuffle=True))
            objects = {"model": model, "optimizer": optimizer, "loader": loader}
            done = (engine.load(tmp_path, missing_ok=True, **objects) or {"step": 0})["step"]
            for step, (x, y) in enumerate(itertools.chain(loader, loader), done + 1):
                engine.forward_backward(model, x + random.random() + numpy.random.rand(), y, mse)
                engine.step(optimizer)
                engine.zero_grad(optimizer)
                if step == stop:
                    return engine.save(tmp_path, step=step, **objects)
                if step == total:
                    return engine.full_state_dict(model), engine.loss_scale

    uninterrupted = ranks(2).run(script, 0, None)[0]
    ranks(2).run(script, 0, 2)
    assert uninterrupted[1] == 256.0
    assert_equal(ranks(2).run(script, 1, None)[0], uninterrupted)


def test_ranks_never_come_to_share_random_numbers_that_they_did_not_share(ranks, tmp_path):
    def script(seeds, load, **options):
        with engine_named("ddp") as engine:
            torch.manual_seed(seeds[engine.rank])
            engine.load(tmp_path, **options) if load else engine.save(tmp_path, step=1)
            return torch.rand(()).item()

    draw = [torch.rand((), generator=torch.Generator().manual_seed(seed)).item() for seed in range(6)]
    ranks(2).run(script, [0, 1], load=False)
    assert ranks(3).run(script, [3, 4, 5], load=True) == [draw[0], draw[1], draw[5]]
    assert ranks(3).run(script, [3, 4, 5], load=True, restore_rng=False) == draw[3:]
    ranks(2).run(script, [2, 2], load=False)
    assert ranks(3).run(script, [3, 4, 5], load=True) == [draw[2]] * 3
    script([2], load=False)
    assert ranks(2).run(script, [3, 4], load=True) == [draw[2], draw[4]]


def test_state_that_differs_by_rank_returns_to_its_rank_or_warns(ranks, tmp_path):
    def script():
        with engine_named("ddp") as engine:
            engine.save(tmp_path, seen={"total": torch.tensor(engine.rank + 5)})
            seen = {"stale": 1}
            engine.load(tmp_path, seen=seen)
            return seen

    assert ranks(2).run(script) == [{"total": 5}, {"total": 6}]
    with engine_named("single") as engine, pytest.warns(UserWarning, match="'seen' differed between the 2"):
        assert engine.load(tmp_path) == {"seen": {"total": 5}}


@pytest.mark.parametrize("name", ["sharded_ddp", "fsdp"])
def test_compiled_and_recomputed_models_save_the_plain_keys(ranks, tmp_path, name):
    def script():
        with engine_named(name, activation_checkpointing=True) as engine:
            training = Training(engine).train(2)
            engine.save(
                tmp_path, **training.objects | {"model": torch.compile(training.model, backend="eager")}
            )

    def with_a_compiled_block():
        model = Model()
        model.blocks[1] = torch.compile(model.blocks[1], backend="eager")
        return model

    ranks(2).run(script)
    assert_close(resume("single", tmp_path), plain(4).state())
    assert_close(resume("single", tmp_path, 0, model=with_a_compiled_block), plain(2).state())


class Annotated(nn.Linear):
    """Has extra state, and saves its bias in another form than it keeps."""

    def __init__(self, note):
        super().__init__(2, 3)
        self.note = note

    def get_extra_state(self):
        return {"note": self.note}

    def set_extra_state(self, state):
        self.note = state["note"]

    def _save_to_state_dict(self, destination, prefix, keep_vars):
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}bias"] = -self.bias.detach()

    def _load_from_state_dict(self, state, prefix, *args):
        state[f"{prefix}bias"] = -state[f"{prefix}bias"]
        super()._load_from_state_dict(state, prefix, *args)


def test_a_model_that_only_contains_a_prepared_one_is_saved_whole(ranks, tmp_path):
    def build(seed):
        torch.manual_seed(seed)
        return nn.Sequential(collections.OrderedDict(net=Net(), probe=Annotated(seed)))

    def script():
        with engine_named("fsdp") as engine:
            saved, loaded = build(0), build(1)
            engine.prepare(saved.net)
            engine.prepare(loaded.net)
            engine.save(tmp_path, model=saved)
            engine.load(tmp_path, model=loaded)
            return engine.full_state_dict(loaded)

    assert_equal(ranks(2).run(script)[0], build(0).state_dict())


def test_loading_before_prepare_resumes_too(ranks, tmp_path):
    def script():
        with engine_named("sharded_ddp") as engine:
            training = plain(0, seed=1)
            engine.load(tmp_path, model=training.model, optimizer=training.optimizer)
            engine.prepare(training.model, training.optimizer)
            return engine.full_state_dict(training.model), engine.full_optimizer_state_dict(
                training.optimizer
            )

    ranks(2).run(train_and_save, "fsdp", tmp_path)
    weights, optimizer = ranks(3).run(script)[0]
    expected = plain(2).state()
    assert_close((weights, optimizer["state"]), (expected["model"], expected["moments"]))


class Projector:
    def __init__(self, like):
        self.basis, self.turns = torch.ones_like(like), 0


class Projected(torch.optim.Optimizer):
    """Keeps a plain object in its state, as GaLore does."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.05})

    @torch.no_grad()
    def step(self, closure=None):
        loss = closure and torch.enable_grad()(closure)()
        for parameter in (
            one for group in self.param_groups for one in group["params"] if one.grad is not None
        ):
            projector = self.state[parameter].setdefault("projector", Projector(parameter.grad))
            projector.basis, projector.turns = (
                projector.basis * 0.5 + parameter.grad.abs(),
                projector.turns + 1,
            )
            parameter -= self.param_groups[0]["lr"] * parameter.grad / projector.basis / projector.turns
        return loss


@pytest.mark.parametrize(("first", "second"), [("ddp", "fsdp"), ("sharded_ddp", "ddp"), ("fsdp", "oss")])
def test_an_optimizers_own_objects_resume_under_another_engine(ranks, tmp_path, first, second):
    ranks(2).run(train_and_save, first, tmp_path, optimizer=Projected)
    resumed = ranks(3).run(resume, second, tmp_path, optimizer=Projected)[0]
    assert_close(resumed["model"], plain(4, optimizer=Projected).model.state_dict())


@pytest.mark.parametrize(
    "named", [["tempfile", "TemporaryDirectory"], [__name__, "Training"], [__name__, "resume"]]
)
def test_a_checkpoint_cannot_name_a_class_that_the_optimizers_module_has_not_defined(tmp_path, named):
    def rename(_, body):
        next(one for one in body["objects"]["optimizer"]["state"].values() if one)["projector"]["object"][
            :2
        ] = named

    train_and_save("single", tmp_path, optimizer=Projected)
    rewrite_manifest(tmp_path, rename)
    assert "no class of the optimizer's package" in refusal(resume, "single", tmp_path, optimizer=Projected)


class Coded(torch.Tensor):
    """Codes and a scale, as quantized state is kept. It takes no operation but being moved."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, codes, scale):
        made = torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=scale.dtype)
        made.codes, made.scale = codes, scale
        return made

    def __tensor_flatten__(self):
        return ["codes", "scale"], None

    @classmethod
    def __tensor_unflatten__(cls, tensors, context, shape, strides):
        return cls(**tensors)

    @classmethod
    def __torch_dispatch__(cls, function, types, args, kwargs=None):
        assert function.__name__.split(".")[0] in ("_to_copy", "to", "detach", "clone"), function
        return cls(args[0].codes.clone(), args[0].scale.clone())


class Quantized(Projected):
    @torch.no_grad()
    def step(self, closure=None):
        loss = closure and torch.enable_grad()(closure)()
        for parameter in (one for one in self.param_groups[0]["params"] if one.grad is not None):
            state = self.state[parameter]
            if not state:
                state["signs"] = Coded(torch.zeros_like(parameter, dtype=torch.int8), torch.ones(()))
            state["signs"].codes += parameter.grad.gt(0.01)
            state["signs"].scale *= 0.5
            parameter -= 0.05 * parameter.grad * (1 + state["signs"].codes * state["signs"].scale)
        return loss


@pytest.mark.parametrize(("first", "second"), [("ddp", "fsdp"), ("sharded_ddp", "ddp")])
def test_state_that_is_a_tensor_subclass_trains_and_resumes(ranks, tmp_path, first, second):
    def finish():
        return resume(second, tmp_path, optimizer=Quantized)["model"]

    ranks(2).run(train_and_save, first, tmp_path, optimizer=Quantized)
    assert_close(ranks(3).run(finish)[0], plain(4, optimizer=Quantized).model.state_dict())
