"""A unit is gathered whenever autograd needs it, however forward is written, and for no longer."""

import contextlib
import dataclasses

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from shardwise import ShardwiseError
from shardwise.engines.errors import PeerError
from tests.engines.conformance.harness import Block, Cluster, Net, mse
from tests.value_reads import ValueReads


@dataclasses.dataclass(slots=True)
class Result:
    hidden: torch.Tensor


class Boxed(Block):
    def forward(self, x):
        return Result(super().forward(x))


class Silent(Block):
    def forward(self, x):
        self.result = super().forward(x)


class WithLoss(Block):
    def forward(self, x):
        output = super().forward(x)
        self.loss = self.up(x).pow(2).mean()
        return output


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(3, 13))

    def forward(self):
        return self.table[1]


class Unusual(Net):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([Boxed(), WithLoss(), Block(), Silent(), WithLoss()])
        self.positions = Positions()

    def forward(self, x):
        boxed, first, plain, silent, last = self.blocks
        silent(plain(first(boxed(self.stem(x) + self.positions()).hidden)))
        return self.head(last(silent.result))


@pytest.mark.parametrize("backward", ["engine", "plain"])
def test_outputs_may_be_objects_attributes_side_losses_or_views_of_weights(cluster, backward):
    def script(run):
        model, optimizer = run.prepared(Unusual())
        for seed in range(3):
            loss = run.loss(model, seed) + model.blocks[1].loss + model.blocks[4].loss
            run.engine.backward(loss) if backward == "engine" else loss.backward()
            run.step(optimizer)
        return run.weights(model)

    cluster.assert_parity(script, wrap=[Block, Positions])


def test_a_loss_may_start_from_what_a_hook_saw_inside_a_unit(cluster):
    def script(run):
        model, optimizer = run.prepared()
        seen = []
        model.blocks[1].up.register_forward_hook(lambda *args: seen.append(args[2]))
        for seed in range(2):
            run.loss(model, seed)
            seen.pop().pow(2).mean().backward()
            run.step(optimizer)
        return run.weights(model)

    cluster.assert_parity(script)


def test_a_loss_from_a_side_result_alone_is_refused_with_a_remedy_that_works(cluster):
    def script(run):
        model, optimizer = run.prepared(nn.Sequential(nn.Linear(7, 13), WithLoss(), WithLoss()))
        model(run.batch(0)[0])
        run.engine.backward(model[1].loss)
        run.step(optimizer)
        return run.weights(model)

    assert all("sharding='grad_op'" in text for text in cluster.errors(script, ShardwiseError))
    cluster.assert_parity(script, sharding="grad_op")


@pytest.mark.parametrize("reentrant", [True, False])
def test_a_checkpoint_may_span_several_units_and_layers_of_the_root(cluster, reentrant):
    class Spanning(Net):
        def forward(self, x):
            x = checkpoint(lambda x: self.blocks[1](self.blocks[0](x)), self.stem(x), use_reentrant=reentrant)
            return checkpoint(lambda x: self.head(self.blocks[2](x)), x, use_reentrant=reentrant)

    def script(run):
        model, optimizer = run.prepared(Spanning())
        run.loss(model, 9).backward()
        return run.train(model, optimizer)

    cluster.assert_parity(script)


def test_forward_may_differentiate_its_own_result(cluster):
    class Forces(Net):
        def forward(self, x):
            (force,) = torch.autograd.grad(super().forward(x.requires_grad_()).sum(), x, create_graph=True)
            return force[:, :5]

    cluster.assert_parity(lambda run: run.train(*run.prepared(Forces())))


def test_function_transforms_may_call_the_model(cluster):
    def script(run):
        model, optimizer = run.prepared()
        for seed in range(2):
            x, y = run.batch(seed)
            slopes = torch.vmap(torch.func.jacrev(model))(x)
            run.engine.backward(mse(torch.vmap(model)(x), y) + slopes.pow(2).mean())
            run.step(optimizer)
        return run.weights(model)

    cluster.assert_parity(script)


def test_what_inference_mode_started_does_not_spoil_training(cluster):
    def script(run):
        model, optimizer = run.prepared()
        with torch.inference_mode():
            state = {name: value.clone() for name, value in model.state_dict().items()}
            model.load_state_dict(state)
            model.head.weight.data = state["head.weight"] if not run.is_reference else model.head.weight.data
            model.blocks[0](run.rows(0, 13))  # which gathers the next block ahead
        run.engine.backward(model.blocks[1](run.rows(1, 13)).mean())
        return run.train(model, optimizer)

    cluster.assert_parity(script, forward_prefetch=True)


def gathered_units(run):
    units = run.engine.parallelism.gatherer.units.values()
    return [unit.name for unit in units if unit.is_fetched]


@pytest.mark.parametrize("reentrant", [None, True, False])
def test_at_most_two_blocks_are_gathered_and_none_after_backward(cluster, reentrant):
    class Deep(Net):
        def features(self, x):
            x, mask = self.stem(x), self.stem.bias.sigmoid()
            for block in self.blocks:
                x, mask = (
                    block(x, mask)
                    if reentrant is None
                    else checkpoint(block, x, mask, use_reentrant=reentrant)
                )
            return x

    class Passing(Block):
        def forward(self, x, mask):
            return super().forward(x) * mask, mask

    def script(run):
        model, seen = Deep(), []
        model.blocks = nn.ModuleList(Passing().requires_grad_(bool(index % 3)) for index in range(6))
        for block in model.blocks:
            block.up.register_full_backward_hook(lambda *_: seen.append(gathered_units(run)))
        run.backward(run.prepared(model)[0], 0)
        return len(seen), max(map(len, seen)), gathered_units(run)

    for calls, most, left in cluster.run(script):
        assert (calls, left) == (6, [])
        assert most <= 3  # with the root


class Failing(torch.autograd.Function):
    @staticmethod
    def forward(_, x):
        return x.clone()

    @staticmethod
    def backward(*_):
        raise torch.OutOfMemoryError("out of memory")


@pytest.mark.parametrize("how", ["engine", "plain", "no_sync", "elsewhere on each rank"])
def test_an_error_in_backward_leaves_nothing_behind(cluster, how):
    def script(run):
        model, optimizer = run.prepared()
        run.backward(model, 8)
        layer = model.blocks[run.engine.rank if how.startswith("elsewhere") else 1].up
        with layer.register_forward_hook(lambda *args: Failing.apply(args[2])):
            loss = run.loss(model, 9)
        with (
            pytest.raises(
                torch.OutOfMemoryError if how != "elsewhere on each rank" else Exception, match="memory"
            ),
            run.engine.no_sync() if how == "no_sync" else contextlib.nullcontext(),
        ):
            loss.backward() if how == "plain" else run.engine.backward(loss)
        model.zero_grad()
        return run.train(model, optimizer)

    cluster.assert_parity(script)


@pytest.mark.parametrize(
    "options", [{}, {"find_unused_parameters": True, "wrap": [Block]}], ids=["same", "any"]
)
@pytest.mark.parametrize("plain", [False, True], ids=["engine", "plain"])
def test_an_error_on_one_rank_reaches_all_and_they_go_on(several, options, plain):
    def script(run):
        model, optimizer = run.prepared()
        fails = run.engine.rank == 0
        with model.blocks[1].up.register_forward_hook(
            lambda *args: Failing.apply(args[2]) if fails else None
        ):
            loss = run.loss(model, 9)
        with pytest.raises(torch.OutOfMemoryError if fails else PeerError, match=r"out of memory|raised"):
            loss.backward() if plain else run.engine.backward(loss)
        optimizer.zero_grad(set_to_none=False)
        return run.train(model, optimizer)

    several.assert_parity(script, **options)


def test_stepping_on_what_a_failed_backward_left_is_refused(cluster):
    def script(run):
        model, optimizer = run.prepared()
        with model.blocks[1].up.register_forward_hook(lambda *args: Failing.apply(args[2])):
            loss = run.loss(model, 9)
        with pytest.raises(torch.OutOfMemoryError):
            loss.backward()
        run.train(model, optimizer)

    assert all("Call zero_grad" in text for text in cluster.errors(script, ShardwiseError))


def test_a_step_after_an_interrupted_forward_leaves_no_stale_weights(cluster):
    def interrupt(*_):
        raise KeyboardInterrupt

    def script(run):
        model, optimizer = run.prepared()
        run.backward(model, 0)
        with model.blocks[1].up.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
            run.loss(model, 9)
        run.step(optimizer)
        return run.train(model, optimizer)

    cluster.assert_parity(script)


def test_buffers_follow_rank_zero_after_a_plain_backward(cluster):
    def script(run):
        model, optimizer = run.prepared(nn.Sequential(nn.BatchNorm1d(7), nn.Linear(7, 5)))
        x, y = run.batch(0, rank=0) if run.is_reference else run.batch(0)
        mse(model(x), y).backward()
        run.step(optimizer)
        return model[0].running_mean

    cluster.assert_parity(script, batch_statistics="per_rank")


def stack(depth):
    return nn.Sequential(nn.Linear(7, 13), *(Block() for _ in range(depth)), nn.Linear(13, 5))


def test_a_steps_messages_do_not_grow_with_the_units(several):
    def script(run):
        lockstep, counts = run.engine.parallelism.world.lockstep, []
        for depth in (2, 12):
            model, optimizer = run.prepared(stack(depth))
            run.train(model, optimizer, range(4))
            before = lockstep.calls
            with torch.no_grad():
                run.loss(model, 0)
            run.backward(model, 0)
            run.engine.clip_grad_norm(optimizer, 1.0)
            run.step(optimizer)
            counts.append(lockstep.calls - before)
        return counts

    for shallow, deep in several.run(script):
        assert shallow == deep < 8


@pytest.mark.parametrize("options", [{}, {"precision": "bf16", "param_dtype": "bf16"}], ids=str)
def test_a_step_reads_no_value_from_the_device(cluster, options):
    def script(run):
        model, optimizer = run.prepared()
        run.train(model, optimizer, range(4))
        x, y = run.batch(0)
        with ValueReads(x, y, *(run.engine.parallelism.shard(p).values for p in model.parameters())) as reads:
            run.engine.forward_backward(model, x, y, mse)
            run.engine.clip_grad_norm(optimizer, 1.0)
            run.step(optimizer)
        return reads.ours

    assert cluster.run(script, **options) == [[]] * cluster.size


def test_hybrid_shards_within_the_ranks_that_share_a_node(ranks):
    def script(run):
        model, optimizer = run.prepared()
        weights = run.train(model, optimizer)
        assert run.is_reference or len(model.stem.weight.to_local()) in (6, 7)
        return weights

    def on_two_nodes(*args):
        with pytest.MonkeyPatch.context() as patch:
            patch.delenv("LOCAL_WORLD_SIZE", raising=False)
            patch.setattr("socket.gethostname", lambda: f"node-{torch.distributed.get_rank() // 2}")
            return args[0](*args[1:])

    class Pool:
        size = 4

        def run(self, *args):
            return ranks(4).run(on_two_nodes, *args)

    Cluster(Pool(), "fsdp", {}).assert_parity(script, sharding="hybrid")
