"""`xla_fsdp` on four devices ends on the weights of one plain process."""

import copy
import itertools
import warnings

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import shardwise
from tests.engines.conformance.harness import Block, Net, Run, assert_close, mse, reference, sgd
from tests.xla.conftest import DEVICES, assert_sharded, compilations, held_by_each_device

pytestmark = pytest.mark.xla

RANKS = 2  # whose rows make one batch


def on_xla(script, **options):
    with shardwise.create_engine("xla_fsdp", **options) as engine:
        torch.manual_seed(0)
        return script(Run(engine, list(range(RANKS)), RANKS))


def assert_parity(script, tolerance=1e-6, **options):
    assert_close(on_xla(script, **options), reference(script, RANKS), tolerance)


@pytest.mark.parametrize(
    "options",
    [{}, {"wrap": ["Linear"]}, {"min_num_params": 300}, {"activation_checkpointing": True, "wrap": [Block]}],
    ids=["blocks", "by-class", "by-size", "recomputed"],
)
def test_training_matches_one_plain_process(options):
    assert_parity(lambda run: run.train(*run.prepared()), **options)


def test_weights_gradients_moments_averages_and_batches_are_really_sharded():
    def script(run):
        model, optimizer = run.prepared(optimizer=torch.optim.AdamW)
        average = run.engine.average_weights(model)
        for x, y in run.engine.prepare_loader(
            DataLoader(TensorDataset(torch.ones(16, 7), torch.ones(16, 5)), 8)
        ):
            assert held_by_each_device(x) == [8 // DEVICES * 7] * DEVICES
            optimizer.zero_grad()
            run.engine.forward_backward(model, x, y, mse)
            optimizer.step()
            average.update()
        with average.applied():
            assert_sharded(model.stem.weight)
        for parameter in model.parameters():
            for tensor in (parameter, parameter.grad, optimizer.state[parameter]["exp_avg_sq"]):
                assert_sharded(tensor)
        for part in average.parts().values():
            assert_sharded(part.boxes[0].values)
        model.load_state_dict(Net().state_dict())
        optimizer.load_state_dict(run.engine.full_optimizer_state_dict(optimizer))
        assert_sharded(model.stem.weight)
        assert_sharded(optimizer.state[model.stem.weight]["exp_avg"])

    on_xla(script)


@pytest.mark.parametrize(
    ("options", "units"),
    [({}, 3), ({"wrap": ["Linear"]}, 7), ({"wrap": ["LayerNorm"]}, 3), ({"min_num_params": 10**6}, 0)],
)
def test_each_unit_ends_its_backward_with_a_barrier(options, units):
    def script(run):
        model, _ = run.prepared()
        run.backward(model, 0)
        return traced(model.stem.weight.grad).count("opt-barrier(")

    assert on_xla(script, **options) == units  # the stem's input needs no gradient


def traced(tensor):
    import torch_xla

    return torch_xla._XLAC._get_xla_tensors_hlo([tensor])


@pytest.mark.parametrize("norm_type", [1.0, 2.0, float("inf")])
def test_accumulation_and_clipping_match(norm_type):
    def script(run):
        model, optimizer = run.prepared()
        norms = []
        for step in range(2):
            with run.engine.no_sync():
                run.backward(model, 3 * step)
            run.backward(model, 3 * step + 1)
            run.backward(model, 3 * step + 2)
            norms.append(run.engine.clip_grad_norm(optimizer, 0.5, norm_type))
            run.engine.clip_grad_value(optimizer, 0.01)
            run.step(optimizer)
        return run.weights(model), [norm.cpu() for norm in norms]

    assert_parity(script, 1e-5)


def test_torchs_own_gru_and_the_clipping_that_torch_xla_puts_in_match():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.rnn, self.head = nn.modules.rnn.GRU(1, 8, batch_first=True), nn.Linear(8, 5)

        def forward(self, x):
            return self.head(self.rnn(x[..., None])[0][:, -1])

    def script(run):
        model, optimizer = run.prepared(Recurrent())
        clip = (nn.utils.clip_grad if run.is_reference else nn.utils).clip_grad_norm_
        for step in range(2):
            run.backward(model, step)
            assert clip(model.parameters(), 0.05) > 0.05
            run.step(optimizer)
        return run.weights(model)

    assert_parity(script)


def test_a_prepared_loader_with_a_ragged_end_and_accumulate_match():
    rows = torch.randn(23, 12, generator=torch.Generator().manual_seed(0))
    data = TensorDataset(*rows.split([7, 5], 1))

    def script(run):
        model, optimizer = run.prepared()
        if run.is_reference:
            steps = [[batch] for batch in DataLoader(data, 14)]
        else:
            batches = iter(run.engine.prepare_loader(DataLoader(data, 7)))  # 7, 7, 7 and 2
            steps = (run.engine.accumulate(itertools.islice(batches, 2)) for _ in range(2))
        for microbatches in steps:
            for x, y in microbatches:
                run.engine.forward_backward(model, x, y, mse)
            run.step(optimizer)
        return run.weights(model)

    assert_parity(script)


def test_bf16_computes_in_bf16_and_keeps_fp32_weights():
    def script(run):
        model, optimizer = run.prepared()
        if not run.is_reference:
            with run.engine.autocast():
                assert model(run.batch(0)[0]).dtype == torch.bfloat16
        return run.train(model, optimizer)

    mixed, exact = on_xla(script, precision="bf16"), reference(script, RANKS)
    assert_close(mixed, exact, 3e-3)
    assert not torch.allclose(mixed["head.weight"], exact["head.weight"], atol=1e-6)
    assert_close(on_xla(script, precision="bf16", activation_checkpointing=True), mixed, 1e-5)


def test_recomputation_happens_in_the_graph_and_replays_dropout():
    class Dropping(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(8, 16))

        def forward(self, x, *, gain):
            return nn.functional.dropout(torch.tanh(self.weight) * x * gain)

    def script(run):
        model = run.engine.prepare(Dropping())
        ones = torch.ones(8, 16, device=run.engine.device)
        output = model(ones, gain=ones + 1)
        run.engine.backward(output.sum())
        return traced(model.weight.grad), output.cpu() != 0, model.weight.grad.cpu() != 0

    graph, kept, trained = on_xla(script, activation_checkpointing=True)
    assert "opt-barrier(" in graph
    assert "opt-barrier(" not in on_xla(script)[0]
    assert 0 < kept.sum() < kept.numel()
    assert torch.equal(kept, trained)


class Awkward(Net):
    def __init__(self):
        super().__init__()
        self.blocks[2].up.weight = self.blocks[0].up.weight
        self.blocks[1].requires_grad_(False)
        self.norm, self.idle = nn.BatchNorm1d(5), nn.Linear(3, 2)
        self.gain = nn.Parameter(torch.tensor(0.7))

    def forward(self, x):
        return self.norm(super().forward(x)) * self.gain


def test_ties_frozen_unused_and_loose_parameters_batchnorm_and_an_earlier_scheduler_match():
    def script(run):
        model, shift = Awkward(), nn.Parameter(torch.rand(5))
        optimizer = sgd([*model.parameters(), shift])
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.7)
        run.engine.prepare(model, optimizer)
        assert model.blocks[2].up.weight is model.blocks[0].up.weight
        for seed in range(3):
            run.engine.forward_backward(model, *run.batch(seed), lambda out, y: mse(out + shift, y))
            run.step(optimizer)
            scheduler.step()
        return run.weights(model), shift.detach().cpu()

    assert_parity(script, 1e-5, sync_bn=True, find_unused_parameters=True)


def test_a_gradient_hook_from_before_prepare_still_runs():
    def script(run):
        model = Net()
        model.blocks[0].up.weight.register_hook(lambda gradient: 3 * gradient)
        model, optimizer = run.prepared(model)
        run.train(model, optimizer, range(2))
        return run.weights(model)

    assert_parity(script)


def test_a_meta_model_gets_the_weights_of_other_engines_and_release_gives_a_plain_one_back():
    def script(run):
        with torch.device("cpu" if run.is_reference else "meta"):
            model = Net()
        model, optimizer = run.prepared(model)
        run.train(model, optimizer, range(2))
        if not run.is_reference:
            run.engine.release(model, "cpu")
        model(torch.ones(1, 7)).sum().backward()
        optimizer.step()
        return copy.deepcopy(model).state_dict()

    assert_parity(script)


def test_a_bert_wrapped_by_size_compiles_nothing_after_its_second_step():
    from transformers import BertConfig, BertForMaskedLM

    def script(run):
        model = BertForMaskedLM(BertConfig(num_hidden_layers=1))
        model, optimizer = run.prepared(model, lambda parameters: torch.optim.AdamW(parameters, 1e-4))
        scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 0.3, total_iters=10)
        counts, losses = [compilations()], []
        for tokens in run.engine.prepare_loader(DataLoader(torch.randint(1000, 1020, (24, 8)), 4)):
            loss = model(input_ids=tokens, labels=tokens).loss
            run.engine.backward(loss)
            run.engine.clip_grad_norm(optimizer, 1.0)
            run.step(optimizer)
            scheduler.step()
            losses.append(loss.item())
            counts.append(compilations())
        assert_sharded(model.bert.embeddings.word_embeddings.weight)
        return counts, losses

    counts, losses = on_xla(script, min_num_params=1e7)
    assert counts[0] < counts[2]
    assert counts[3:] == [counts[2]] * 4
    assert losses[-1] < losses[0]


def test_only_steps_that_keep_compiling_warn_and_only_once():
    def script(run, sizes):
        model, optimizer = run.prepared(nn.Linear(4, 4))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for size in sizes:
                run.engine.backward(model(torch.rand(size, 4).to(run.engine.device)).mean())
                run.step(optimizer)
        return [str(one.message) for one in caught]

    assert on_xla(lambda run: script(run, [4, 8] * 7)) == []
    (warning,) = on_xla(lambda run: script(run, range(9, 20)))
    assert "batches whose size or length changes" in warning


def test_what_xla_cannot_train_is_refused_at_prepare():
    def script(run):
        with pytest.raises(shardwise.ShardwiseError, match="LBFGS decides on the host"):
            run.prepared(model := Net(), torch.optim.LBFGS)
        assert model.stem.weight.device.type == "cpu"
        with pytest.raises(shardwise.ShardwiseError, match="sparse=False"):
            run.prepared(nn.Embedding(4, 4, sparse=True))

    on_xla(script)
