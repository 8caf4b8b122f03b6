"""Options change memory and speed, never the weights."""

import contextlib
from unittest import mock

import pytest
import torch
from torch import nn

from benchmarks.traffic import bytes_sent
from shardwise import ConfigError, ShardwiseError
from shardwise.engines.batch.scopes import Hooks
from tests.engines.conformance.harness import ENGINES, Block, Net, assert_close, reference, sgd
from tests.engines.conformance.test_loops import accumulating


def plain_training(run):
    return run.train(*run.prepared())


@pytest.mark.parametrize("bucket_mb", [1e-6, None])
def test_any_bucket_size(cluster, bucket_mb):
    cluster.assert_parity(plain_training, bucket_mb=bucket_mb)


def test_a_gradient_that_fills_its_bucket_travels_unpacked_and_still_accumulates(cluster):
    """96 elements need no padding at 2 or 3 ranks."""

    def script(run):
        model = nn.Sequential(nn.Linear(7, 96), nn.Tanh(), nn.Linear(96, 5))
        model, optimizer = run.prepared(model)
        for set_to_none in (True, False, True):
            with run.engine.no_sync() if set_to_none else contextlib.nullcontext():
                run.backward(model, 0)
            run.backward(model, 1)
            run.engine.step(optimizer)
            run.engine.zero_grad(optimizer, set_to_none)
        return run.train(model, optimizer)

    cluster.assert_parity(script, bucket_mb=1e-6)


@pytest.mark.parametrize(("dtype", "tolerance"), [("bf16", 2e-3), ("fp16", 2e-4)])
def test_gradients_may_travel_in_16_bits(cluster, dtype, tolerance):
    script = accumulating([False, True, False])
    expected = reference(script, cluster.size)
    for weights in cluster.run(script, reduce_dtype=dtype):
        assert_close(weights, expected, tolerance)
        assert (weights["head.weight"] - expected["head.weight"]).abs().max() > 1e-6


def wide():
    model = Net()
    for block in model.blocks:
        block.up, block.down = nn.Linear(13, 10_091), nn.Linear(10_091, 13)
    return model


@pytest.mark.only_on("2-network")
def test_bf16_gradients_may_travel_in_fp32(cluster):
    """Of two ranks, each sends the other half of its gradients, which then take 2 more bytes an element."""

    def script(run):
        model, optimizer = run.prepared(wide().bfloat16(), lambda parameters: sgd(parameters, 0.001))
        run.engine.barrier()
        before = bytes_sent()
        run.backward(lambda x: model(x.bfloat16()), 0)
        run.step(optimizer)
        weights = run.engine.full_state_dict(model)
        run.engine.barrier()
        return weights, (bytes_sent() - before) / sum(parameter.numel() for parameter in model.parameters())

    (weights, narrow), _ = cluster.run(script, bucket_mb=0.5)
    (wider_weights, wider), _ = cluster.run(script, bucket_mb=0.5, reduce_dtype="fp32")
    assert 0.9 < wider - narrow < 2.1  # an all-reduce also sends the result back
    assert_close(wider_weights, weights, 0.01)
    assert_close(wider_weights, reference(script, 2)[0], 0.01)


@pytest.mark.parametrize(
    ("name", "which"), [*((name, True) for name in ENGINES), ("oss", ["Block"]), ("fsdp", [Block])]
)
def test_activation_checkpointing_recomputes_in_training_only(cluster, which):
    def script(run):
        model, optimizer = run.prepared()
        calls = []
        model.blocks[1].up.register_forward_pre_hook(lambda *_: calls.append(model.training))
        run.train(model, optimizer, [0])
        weights = run.train(model.eval(), optimizer, [1])
        assert calls == ([True, False] if run.is_reference else [True, True, False])
        return weights

    cluster.assert_parity(script, activation_checkpointing=which)


def test_recomputation_repeats_dropout_and_spectral_norm(cluster):
    class Noisy(Block):
        def __init__(self):
            super().__init__()
            nn.utils.parametrizations.spectral_norm(self.up)
            self.norm = nn.Sequential(nn.BatchNorm1d(13), nn.Dropout(0.3))

    def script(run):
        return run.train(*run.prepared(nn.Sequential(nn.Linear(7, 13), Noisy(), Noisy(), nn.Linear(13, 5))))

    assert_close(cluster.run(script, activation_checkpointing=True), cluster.run(script))


# ddp and oss hook into backward as sharded_ddp does.
@pytest.mark.parametrize("name", ["sharded_ddp", "fsdp"])
def test_compile_builds_graphs_and_keeps_the_keys(cluster):
    def script(run):
        torch.compiler.reset()
        compiled = []
        model, optimizer = run.prepared()
        model.blocks[0].up.register_forward_hook(lambda *_: compiled.append(torch.compiler.is_compiling()))
        weights = run.train(model, optimizer, [0, 1])
        assert compiled[-1] != run.is_reference
        return weights

    cluster.assert_parity(script, compile="aot_eager")


@pytest.mark.scripts
@pytest.mark.timeout(600)
@pytest.mark.only_on("2-network", "nccl")
@pytest.mark.parametrize("name", ["sharded_ddp", "fsdp"])
def test_the_default_compiler_generates_kernels_that_train_the_same(cluster):
    def script(run):
        from torch._inductor import config, metrics
        from torch.compiler import reset  # through `torch`, cloudpickle would send torch.compiler.config

        reset()
        metrics.reset()
        with config.patch(compile_threads=1):  # a pool of compilers would outlive the test
            weights = run.train(*run.prepared(), [0, 1])
        assert run.is_reference or metrics.generated_kernel_count
        return weights

    cluster.assert_parity(script, 1e-5, compile=True)


@pytest.mark.parametrize("name", ["ddp", "oss", "fsdp"])
def test_a_model_that_the_user_compiled_keeps_the_keys(cluster):
    def script(run):
        torch.compiler.reset()
        return run.train(
            *run.prepared(Net() if run.is_reference else torch.compile(Net(), backend="eager")), [0, 1]
        )

    cluster.assert_parity(script)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"activation_checkpointing": ["Blok"]}, "Did you mean 'Block'?"),
        ({"compile": "inducter"}, "'inductor'?"),
    ],
)
@pytest.mark.parametrize("name", ["ddp", "fsdp"])
def test_a_name_that_matches_nothing_is_refused(cluster, options, words):
    assert all(words in text for text in cluster.errors(plain_training, ConfigError, **options))


only_fsdp = pytest.mark.parametrize("name", ["fsdp"])

FSDP_OPTIONS = [
    {"sharding": "grad_op"},
    {"sharding": "none"},
    {"sharding": "hybrid"},
    {"sharding": "hybrid", "shard_size": 1},
    {"forward_prefetch": True},
    {"backward_prefetch": False},
    {"cpu_offload": True},
    {"cpu_offload": True, "sharding": "grad_op", "forward_prefetch": True, "activation_checkpointing": True},
    {"min_num_params": 100},
    {"find_unused_parameters": True},
]


@only_fsdp
@pytest.mark.parametrize("options", FSDP_OPTIONS, ids=str)
def test_every_fsdp_mode_accumulates_in_and_out_of_no_sync(cluster, options):
    scripts = accumulating([1, 1, 0, 1], 0.1), accumulating([0, 0, 1, 0])
    cluster.assert_parity(lambda run: [script(run) for script in scripts], **options)


def gathered_so_far(run):
    """The elements whose all-gather has started when the first block runs forward, and the last one backward."""
    model, optimizer = run.prepared(wide(), lambda parameters: sgd(parameters, 0.001))
    run.train(model, optimizer, [0])
    transport, seen = type(run.engine.parallelism.world.collectives()), []
    start, started = transport.start_all_gather, []

    def counting(self, flat, *args, **kwargs):
        started.append(flat.numel())
        return start(self, flat, *args, **kwargs)

    model.blocks[0].up.register_forward_hook(lambda *_: seen.append(sum(started)))
    model.blocks[2].up.register_full_backward_hook(lambda *_: seen.append(sum(started)))
    with mock.patch.object(transport, "start_all_gather", counting):
        run.backward(model, 1)
    return torch.tensor(seen) / sum(parameter.numel() for parameter in model.blocks[0].parameters())


@only_fsdp
@pytest.mark.only_on("2-network", "nccl")  # shared memory moves nothing in the background
def test_each_prefetch_starts_the_next_blocks_gather_before_this_one_computes(several):
    def blocks(forward, backward):
        return several.run(gathered_so_far, forward_prefetch=forward, backward_prefetch=backward)[0]

    neither = blocks(False, False)
    assert (blocks(True, False) - neither).tolist() == pytest.approx([1, 0], abs=0.1)
    assert (blocks(False, True) - neither).tolist() == pytest.approx([0, 1], abs=0.1)


class AskedDevices(torch.overrides.TorchFunctionMode):
    """By address, the device on which memory was asked for. A tensor on `cpu:1` forgets its index."""

    def __init__(self):
        super().__init__()
        self.of = {}

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if type(result) is torch.Tensor and "device" in (kwargs or {}):
            self.of[result.untyped_storage().data_ptr()] = kwargs["device"]
        return result


@only_fsdp
@pytest.mark.parametrize("offload", [False, True])
def test_offload_keeps_shards_gradients_and_state_on_the_cpu(cluster, offload):
    def script(run):
        # Without a GPU, an index tells the device that computes from the CPU.
        device = run.engine.device if run.engine.device.type == "cuda" else torch.device("cpu", 1)
        run.engine.parallelism.world.device = device
        with AskedDevices() as asked:
            model, optimizer = run.prepared()
        run.backward(model, 0)
        run.engine.step(optimizer)
        parallelism, parameters = run.engine.parallelism, list(model.parameters())
        held = [parallelism.shard(one).values for one in parameters] + [
            *map(parallelism.gradient, parameters)
        ]
        held += [state["momentum_buffer"] for state in optimizer.state.values()]
        assert {one.device.type for one in held} == {"cpu" if offload else device.type}
        home = asked.of[parallelism.shard(model.head.weight).values.untyped_storage().data_ptr()]
        return home != device

    assert cluster.run(script, cpu_offload=offload) == [offload] * cluster.size


@only_fsdp
@pytest.mark.parametrize("options", [{}, {"forward_prefetch": True, "sharding": "grad_op"}], ids=str)
def test_fsdp_gathers_large_and_small_parameters_and_no_prefetch_goes_stale(cluster, options):
    def script(run):
        model = wide()
        model, optimizer = run.prepared(model, lambda parameters: sgd(parameters, 0.001))
        run.train(model, optimizer, [0])
        # The first block's backward is prefetched for and never comes. So is the second block's forward.
        run.engine.backward(model.blocks[1](model.blocks[0](run.rows(1, 13)).detach()).mean())
        with torch.no_grad():
            model.blocks[0](run.rows(2, 13))
        run.step(optimizer)
        return run.train(model, optimizer, [3])

    cluster.assert_parity(script, 1e-5, **options)


@only_fsdp
@pytest.mark.parametrize(
    ("options", "units"),
    [
        ({}, ["", "blocks.0", "blocks.1", "blocks.2"]),
        ({"wrap": ["LayerNorm"]}, ["", "blocks.0.norm", "blocks.1.norm", "blocks.2.norm"]),
        ({"wrap": lambda module: getattr(module, "out_features", 0) == 5}, ["", "head"]),
        ({"min_num_params": 235}, ["", *(f"blocks.{i}{part}" for i in range(3) for part in ("", ".up"))]),
    ],
)
def test_fsdp_wraps_by_repetition_class_callable_or_size(cluster, options, units):
    def script(run):
        model, optimizer = run.prepared()
        hooks = {name: module._forward_pre_hooks.values() for name, module in model.named_modules()}
        found = [
            name
            for name in hooks
            if any(type(getattr(one, "__self__", 0)) is not Hooks for one in hooks[name])
        ]
        assert run.is_reference or found == units
        return run.train(model, optimizer)

    cluster.assert_parity(script, **options)


@only_fsdp
def test_fsdp_divides_the_gradient_sum_by_a_given_factor(cluster):
    def script(run):
        model, optimizer = run.prepared()
        run.backward(model, 0, run.size / 8 if run.is_reference else 1)
        run.step(optimizer)
        return run.weights(model)

    cluster.assert_parity(script, gradient_divide_factor=8)


@only_fsdp
@pytest.mark.parametrize("options", [{"cpu_offload": True}, {"param_dtype": "fp16"}], ids=str)
def test_fsdp_scales_the_loss_with_offload_and_with_16_bit_gathers(cluster, options):
    def script(run):
        model = Net()
        model.blocks[0].norm = nn.BatchNorm1d(13).eval()
        model.blocks[1].requires_grad_(False)
        model, optimizer = run.engine.prepare(model, sgd(model.parameters()))
        if not run.is_reference:
            run.backward(model, 0, torch.inf)
            assert (run.step(optimizer), run.engine.loss_scale) == (False, 128)
        model.requires_grad_(True)
        with run.engine.no_sync():
            run.backward(model, 5)
        return run.train(model, optimizer)

    cluster.assert_parity(script, 3e-3, precision="fp16", scaler={"init_scale": 256}, **options)


@only_fsdp
def test_saving_an_fsdp_shard_as_if_it_were_the_model_is_refused(cluster, tmp_path):
    def script(run):
        torch.save(run.prepared()[0].state_dict(), tmp_path / f"{run.engine.rank}.pt")

    assert all("engine.full_state_dict" in text for text in cluster.errors(script, ShardwiseError))
