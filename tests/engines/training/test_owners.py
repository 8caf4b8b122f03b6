import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import shardwise
from shardwise.engines.data_parallel.layout import assign_owners
from tests.engines.conformance.harness import Net, assert_close, sgd
from tests.engines.training.optimizers import Lamb, OptionalExtragradient


def muon_and_adamw(model):
    inner = [
        p for name, p in model.named_parameters() if p.ndim == 2 and ("blocks" in name or "layers" in name)
    ]
    rest = [p for p in model.parameters() if not any(p is one for one in inner)]
    return torch.optim.Muon(inner, lr=0.01), torch.optim.AdamW(rest, lr=1e-3, eps=1e-4)


def train(run, model, optimizers, seeds, loss=None):
    for seed in seeds:
        run.engine.backward((loss or run.loss)(model, seed))
        if run.is_reference:
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        else:
            run.engine.clip_grad_norm(list(optimizers), 0.5)
        for optimizer in optimizers:
            run.step(optimizer)


@given(st.lists(st.integers(1, 10_000), max_size=30), st.integers(1, 8))
def test_owners_differ_by_at_most_one_tensor(sizes, ranks):
    loads = [0] * ranks
    tensors = [torch.empty(size, device="meta") for size in sizes]
    owners = list(map(assign_owners(tensors, loads).get, tensors))
    assert loads == [sum(s for s, o in zip(sizes, owners, strict=True) if o == rank) for rank in range(ranks)]
    assert max(loads) - min(loads) <= max(sizes, default=0)


@pytest.mark.parametrize(
    ("optimizer", "size", "options"),
    [
        (Lamb, 3, {}),
        (torch.optim.Adafactor, 2, {"cpu_offload": True}),
        (Lamb, 4, {"sharding": "hybrid", "shard_size": 2}),
    ],
)
def test_whole_tensor_optimizers_and_their_state_equal_one_process(on, optimizer, size, options):
    def script(run):
        model, prepared = run.prepared(optimizer=optimizer)
        weights = run.train(model, prepared)
        state = run.engine.full_optimizer_state_dict(prepared)
        return weights, (state if run.is_reference else run.engine.broadcast(state))["state"]

    on("fsdp", size, **options).assert_parity(script, 1e-5)


@pytest.mark.parametrize("size", [2, 3])
def test_a_llama_under_muon_equals_one_process(on, size):
    pytest.importorskip("transformers")

    def script(run):
        from transformers import LlamaConfig, LlamaForCausalLM

        config = LlamaConfig(
            vocab_size=31, hidden_size=16, intermediate_size=22, num_hidden_layers=2, num_attention_heads=2
        )
        model = LlamaForCausalLM(config)

        def loss(model, seed):
            tokens = (run.rows(seed, 6).abs() * 1000).long() % 31
            return model(tokens, labels=tokens).loss

        model, *optimizers = run.engine.prepare(model, *muon_and_adamw(model))
        train(run, model, optimizers, range(3), loss)
        return run.weights(model)

    # Muon orthogonalises in bf16, which turns a rounding of the gradient into 1% of an update.
    on("fsdp", size).assert_parity(script, 5e-4)


def test_each_tensor_has_one_owner_and_few_are_whole_at_a_time(on):
    def script(run):
        shown = []

        class Counting(Lamb):
            def step(self):
                shown.append(sum(parameter.numel() for parameter in self.param_groups[0]["params"]))
                super().step()

        model, optimizer = run.prepared(optimizer=Counting)
        shown.clear()  # of the steps that `prepare` has tried on a copy
        run.train(model, optimizer, [0])
        return shown, sum(entry["mean"].numel() for entry in optimizer.state.values() if entry)

    sizes = [parameter.numel() for parameter in Net().parameters()]
    results = on("fsdp", 3).run(script)
    assert sum(held for _, held in results) == sum(sizes)
    for shown, held in results:
        assert sum(shown) == held <= sum(sizes) / 3 + max(sizes)
        assert max(shown) <= max(sizes)


@pytest.mark.parametrize("options", [{}, {"precision": "bf16", "master_weights": True}])
def test_muon_resumes_under_other_engines(on, tmp_path, options):
    def script(seeds, load=None, save=None):
        def run_it(run):
            model = Net()
            model, muon, adamw = run.engine.prepare(model, *muon_and_adamw(model))
            objects = {"model": model, "muon": muon, "adamw": adamw}
            if load:
                run.engine.load(tmp_path / load, **objects)
            train(run, model, (muon, adamw), seeds)
            if save:
                run.engine.save(tmp_path / save, **objects)
            return dict(run.engine.full_state_dict(model)), run.engine.full_optimizer_state_dict(muon).get(
                "state"
            )

        return run_it

    first = on("fsdp", 2).run(script([0, 1], save="a"), **options)[0]
    assert_close(on("sharded_ddp", 3).run(script([], "a", "b"), **options)[0], first, 0)
    resumed = on("fsdp", 2).run(script([2], "b"), **options)[0]
    assert_close(resumed, on("fsdp", 2).run(script([0, 1, 2]), **options)[0], 0)


def test_a_closure_runs_once_however_many_rounds_there_are(on):
    def script(run):
        model, optimizer = run.prepared(optimizer=Lamb)
        seeds = iter(range(3))

        def closure():
            optimizer.zero_grad()
            run.backward(model, next(seeds))

        for _ in range(3):
            optimizer.step(closure)
        return run.weights(model)

    on("fsdp").assert_parity(script, 1e-5)


def test_a_closure_in_the_middle_of_an_update_is_refused(on):
    def script(run):
        model, optimizer = run.prepared(optimizer=OptionalExtragradient)
        run.backward(model, 0)
        optimizer.step(lambda: run.backward(model, 0))

    for text in on("fsdp").errors(script, shardwise.ShardwiseError):
        assert "'sharded_ddp'" in text


def test_state_that_is_split_already_is_not_given_an_owner(on):
    def script(run):
        model, _ = run.prepared(optimizer=sgd)
        run.engine.prepare(model, Lamb(model.parameters()))

    for text in on("fsdp").errors(script, shardwise.ShardwiseError):
        assert "Pass all optimizers at once" in text
