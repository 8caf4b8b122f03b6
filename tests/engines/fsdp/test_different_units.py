"""With `find_unused_parameters`, ranks may run different units, in any order and any number of times."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from shardwise import ShardwiseError
from tests.engines.conformance.harness import Block, Cluster, Net, mse

ANY_ORDER = {"find_unused_parameters": True, "wrap": [Block]}


class Routed(Net):
    def __init__(self):
        super().__init__()
        self.blocks.append(Block())

    def forward(self, x, route):
        x = self.stem(x)
        for index in route:
            x = self.blocks[index](x)
        return self.head(x)


def mean_loss(run, loss_of_rank):
    return sum(map(loss_of_rank, run.ranks)) / len(run.ranks)


def routed_loss(run, model, seed, routes):
    return mean_loss(
        run, lambda rank: mse(model(run.batch(seed, rank)[0], routes[rank]), run.batch(seed, rank)[1])
    )


ROUTES = [[[0, 1, 2], [0, 2], []], [[2, 1, 0], [0, 1, 2], [1]], [[1], [1, 1, 0, 1], [2, 2]]]


@pytest.mark.parametrize(
    "options",
    [{}, {"sharding": "grad_op", "forward_prefetch": True}, {"activation_checkpointing": True}],
    ids=str,
)
def test_ranks_skip_reorder_and_repeat_units_and_an_idle_one_gets_no_gradient(cluster, options):
    def script(run):
        model, optimizer = run.prepared(Routed())
        for seed, routes in enumerate(ROUTES):
            with run.engine.no_sync():
                run.engine.backward(routed_loss(run, model, 9, routes[::-1]))
            loss = routed_loss(run, model, seed, routes)
            if not run.is_reference:  # the user's own collectives, which serve nobody
                dist.all_reduce(loss.detach().clone())
            if seed == 1:
                optimizer.zero_grad()
            loss.backward() if seed else run.engine.backward(loss)
            if not run.is_reference:
                dist.barrier()
            run.engine.clip_grad_norm(optimizer, 0.5)
            assert all(parameter.grad is None for parameter in model.blocks[3].parameters())
            run.step(optimizer)
        return run.weights(model)

    cluster.assert_parity(script, **ANY_ORDER, **options)


@pytest.mark.parametrize(
    "options", [{}, {"forward_prefetch": True, "activation_checkpointing": True}], ids=str
)
@pytest.mark.parametrize(
    "then", [[[0], [], [0]], [[3, 2], [0, 1, 2], [1, 1]], [[0, 2], [0, 1, 2], [2]]], ids=str
)
def test_steady_passes_need_few_messages_and_may_change_at_any_time(cluster, options, then):
    def script(run):
        (model, optimizer), hooked, messages = run.prepared(Routed()), [], []
        model.blocks[1].up.weight.register_post_accumulate_grad_hook(lambda _: hooked.append(1))
        for seed, routes in enumerate([ROUTES[0]] * 5 + [then] + [ROUTES[0]] * 3):
            lockstep = None if run.is_reference else run.engine.parallelism.world.lockstep
            before = lockstep.calls if lockstep else 0
            run.engine.backward(routed_loss(run, model, seed, routes))
            messages.append(lockstep.calls - before if lockstep else 0)
            hooked.append(sum(parameter.grad is None for parameter in model.parameters()))
            if seed == 7:
                run.engine.backward(routed_loss(run, model, 20, then))
            run.step(optimizer)
        assert run.is_reference or messages[4] <= 10 < messages[1], messages
        return run.weights(model), torch.tensor(hooked)

    cluster.assert_parity(script, 1e-5, **ANY_ORDER, **options)


@pytest.mark.parametrize("where", ["forward", "backward"])
def test_a_rank_may_fail_in_a_steady_pass(cluster, where):
    def fail(*_):
        raise ArithmeticError("on purpose")

    def script(run):
        model, optimizer = run.prepared(Routed())
        for seed in range(9):
            if seed != 4:
                run.engine.backward(routed_loss(run, model, seed, ROUTES[1]))
                run.step(optimizer)
            elif not run.is_reference:
                register = getattr(model.blocks[1].up, f"register_{where.replace('back', 'full_back')}_hook")
                hook = register(fail) if run.engine.rank == 0 else None
                with contextlib.suppress(ArithmeticError, ShardwiseError):
                    loss = routed_loss(run, model, seed, ROUTES[1])
                    if where == "backward":
                        run.engine.backward(loss)
                if hook is not None:
                    hook.remove()
                optimizer.zero_grad()
                run.engine.barrier()
        return run.weights(model)

    cluster.assert_parity(script, 1e-5, **ANY_ORDER)


@settings(max_examples=6)
@given(
    st.lists(
        st.lists(st.lists(st.integers(0, 3), max_size=4), min_size=4, max_size=4), min_size=2, max_size=2
    )
)
def test_any_routes_under_hybrid_sharding(ranks, steps):
    def script(run):
        model, optimizer = run.prepared(Routed())
        model.blocks[1].requires_grad_(False)
        for seed, routes in enumerate(
            [steps[0]] * 2 + steps
        ):  # the third follows a plan, and the last leaves it
            run.engine.backward(routed_loss(run, model, seed, routes))
            run.step(optimizer)
        return run.weights(model)

    Cluster(ranks(4), "fsdp", {"sharding": "hybrid", "shard_size": 2}).assert_parity(script, **ANY_ORDER)


def test_synchronised_batchnorm_may_follow_units_that_only_some_ranks_ran(cluster):
    def script(run):
        model = nn.ModuleDict({"routed": Routed(), "norm": nn.BatchNorm1d(5), "last": Block(5)})
        model, optimizer = run.prepared(model)
        for seed, routes in enumerate(ROUTES):
            hidden = torch.cat([model.routed(run.batch(seed, rank)[0], routes[rank]) for rank in run.ranks])
            run.engine.backward(mse(model.last(model.norm(hidden)), run.batch(seed)[1]))
            run.step(optimizer)
        return run.weights(model)

    cluster.assert_parity(script, 1e-5, sync_bn=True, **ANY_ORDER)


def test_one_rank_may_differentiate_by_its_inputs_before_all_zero_their_gradients(cluster):
    def script(run):
        model, optimizer = run.prepared()

        def loss(seed, rank):
            x, y = run.batch(seed, rank)
            if rank == 0:  # an adversarial example
                x = x + torch.autograd.grad(mse(model(x.requires_grad_()), y), x)[0]
            return mse(model(x.detach()), y)

        for seed in range(2):
            total = mean_loss(run, lambda rank, seed=seed: loss(seed, rank))
            optimizer.zero_grad()
            run.engine.backward(total)
            optimizer.step()
        return run.weights(model)

    cluster.assert_parity(script, **ANY_ORDER)


class TwoTowers(nn.Module):
    def __init__(self):
        super().__init__()
        self.text = Net()
        self.vision = nn.Sequential(nn.Linear(9, 13), Block(), Block(), nn.Linear(13, 7))

    def forward(self, tokens, image=None):
        return self.text(tokens if image is None else tokens + self.vision(image))


def two_towers(run):
    model, optimizer = run.prepared(TwoTowers())

    def loss(seed, rank):
        x, y = run.batch(seed, rank)
        return mse(model(x, run.rows(seed, 9, rank=rank) if rank != seed % 2 and seed != 2 else None), y)

    for seed in range(4):
        run.engine.backward(mean_loss(run, lambda rank, seed=seed: loss(seed, rank)))
        run.step(optimizer)
    return run.weights(model)


@pytest.mark.only_on("2-network", "3-shared", "3-strict", "nccl")
def test_a_vision_tower_runs_only_on_the_ranks_that_have_images(cluster):
    cluster.assert_parity(two_towers, **ANY_ORDER)


def test_without_the_option_the_error_names_both_units_and_the_option(several):
    for text in several.errors(two_towers, ShardwiseError, wrap=[Block]):
        assert "'text.blocks." in text  # a GPU is already gathering the next
        assert "'vision.1'" in text
        assert "find_unused_parameters=True" in text


def test_without_the_option_evaluation_never_returns_what_mixed_units_computed(several):
    def script(run):
        model, _ = run.prepared(Routed())
        with torch.no_grad():
            model(run.batch(0)[0], [run.engine.rank])
        raise AssertionError("forward returned")

    assert all("fsdp unit 'blocks." in text for text in several.errors(script, ShardwiseError))


@pytest.mark.only_on("2-network", "3-shared", "nccl")
def test_whisper_with_layer_drop(cluster):
    transformers = pytest.importorskip("transformers")
    sizes = {
        "vocab_size": 11,
        "num_mel_bins": 3,
        "d_model": 8,
        "max_source_positions": 4,
        "max_target_positions": 4,
    }
    for side in ("encoder", "decoder"):
        sizes |= {
            f"{side}_layers": 3,
            f"{side}_attention_heads": 2,
            f"{side}_ffn_dim": 7,
            f"{side}_layerdrop": 0.4,
        }
    tokens = dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 0)
    config = transformers.WhisperConfig(**sizes, **tokens, suppress_tokens=None, begin_suppress_tokens=None)

    def script(run):
        model, optimizer = run.prepared(transformers.WhisperForConditionalGeneration(config))
        ran = set()
        for layer in [*model.model.encoder.layers, *model.model.decoder.layers]:
            layer.register_forward_hook(lambda layer, *_: ran.add(layer))

        def loss(seed, rank):
            torch.manual_seed(10 * seed + rank)
            ran.clear()
            labels = run.rows(seed, 3, 11, rank=rank).argmax(-1)
            result = model(run.rows(seed, 3, 8, rank=rank), labels=labels, use_cache=False).loss
            assert len(ran) < 6
            return result

        for seed in range(3):
            run.engine.backward(mean_loss(run, lambda rank, seed=seed: loss(seed, rank)))
            run.step(optimizer)
        return run.weights(model)

    cluster.assert_parity(
        script, find_unused_parameters=True, wrap=["WhisperEncoderLayer", "WhisperDecoderLayer"]
    )


def generating(lengths):
    def script(run):
        import transformers

        config = transformers.LlamaConfig(
            vocab_size=17, hidden_size=8, intermediate_size=7, num_hidden_layers=2, num_attention_heads=2
        )
        model, optimizer = run.prepared(transformers.LlamaForCausalLM(config))
        results = {}
        for seed in range(2):
            for rank in (rank for rank in run.ranks if lengths[rank]):
                prompt = run.rows(seed, 2, 17, rank=rank).argmax(-1)
                with torch.inference_mode() if seed else contextlib.nullcontext():
                    output = model.generate(
                        prompt, min_new_tokens=lengths[rank], max_new_tokens=lengths[rank]
                    )
                    results[seed, rank] = output, model.lm_head(model.model.embed_tokens(output)).detach()
            if not run.is_reference:
                run.engine.barrier()
            text = run.rows(seed, 3, 17).argmax(-1)
            run.engine.backward(model(text, labels=text).loss)
            run.step(optimizer)
        for others in [] if run.is_reference else run.engine.all_gather_object(results):
            results |= others
        return results, run.weights(model)

    return script


@pytest.mark.parametrize(
    "lengths", [(2, 5, 1, 3) * 2, (4, *[0] * 7)], ids=["different lengths", "rank 0 alone"]
)
def test_generate(cluster, lengths):
    pytest.importorskip("transformers")
    cluster.assert_parity(generating(lengths), find_unused_parameters=True, wrap=["LlamaDecoderLayer"])


def test_generate_on_rank_zero_alone_needs_the_option(several):
    def script(run):
        model, _ = run.prepared()
        if run.engine.rank == 0:
            with torch.no_grad():
                run.loss(model, 0)
        run.engine.barrier()

    assert all("find_unused_parameters=True" in text for text in several.errors(script, ShardwiseError))
