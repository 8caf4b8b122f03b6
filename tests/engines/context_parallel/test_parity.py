"""Training with a sliced sequence ends on one process's weights."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from shardwise import PeerError, ShardwiseError
from tests.engines.context_parallel.models import (
    VOCABULARY,
    Decoder,
    assert_parity,
    batch,
    decoders_loss,
    language_model,
    models_loss,
    started,
    train,
)

pytest.importorskip("transformers")


def model_of(architecture, **changes):
    return functools.partial(language_model, architecture, **changes)


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize(
    ("architecture", "name", "kind"),
    [("llama", "fsdp", "plain"), ("gpt2", "sharded_ddp", "padded"), ("mistral", "ddp", "packed")],
)
def test_three_architectures_equal_one_process(backend, architecture, name, kind, size):
    pool, options = backend(size)
    assert_parity(pool, name, size, model_of(architecture), kind=kind, options=options)


@pytest.mark.parametrize(
    ("architecture", "name", "kind"),
    [
        ("llama", "oss", "one answer"),
        ("gemma2", "fsdp", "padded"),
        ("opt", "ddp", "padded"),
        ("bloom", "sharded_ddp", "padded"),
        ("mixtral", "fsdp", "padded"),
        ("mamba", "ddp", "plain"),
        ("lfm2", "fsdp", "padded"),
    ],
)
def test_two_groups_with_batches_of_their_own_equal_one_process(ranks, architecture, name, kind):
    assert_parity(ranks(4), name, 2, model_of(architecture), kind=kind)


@pytest.mark.parametrize("length", [3, 7])
def test_a_sequence_may_be_shorter_than_the_chunks_or_barely_longer(ranks, length):
    assert_parity(
        ranks(3), "fsdp", 3, Decoder, decoders_loss, length=length, options={"transport": "network"}
    )


def test_microbatches_are_weighed_by_their_targets(ranks):
    assert_parity(ranks(4), "sharded_ddp", 2, model_of("llama"), kind="padded", microbatches=3)


def shifted(model, inputs):
    logits = model(inputs["input_ids"], attention_mask=inputs["attention_mask"]).logits
    return logits[:, :-1], inputs["labels"][:, 1:]


def smoothed_and_weighted(model, inputs, engine):
    logits, labels = shifted(model, inputs)
    weight = torch.linspace(0.5, 2, VOCABULARY)
    return F.cross_entropy(logits.transpose(1, 2), labels, weight, label_smoothing=0.1)


def masked_mean_with_a_z_loss(model, inputs, engine):
    logits, labels = shifted(model, inputs)
    chosen, mask = logits.log_softmax(-1).gather(-1, labels.clamp(min=0)[..., None])[..., 0], labels >= 0
    return -(chosen * mask).sum() / mask.sum() + 0.01 * logits.logsumexp(-1).square().mean()


def preference(model, inputs, engine):
    logits, labels = shifted(model, inputs)
    scores = -F.cross_entropy(logits.permute(0, 2, 1), labels, reduction="none").sum(1)
    return -F.logsigmoid(0.1 * (scores[0::2] - scores[1::2])).mean()


def selected_and_last(model, inputs, engine):
    logits, labels = shifted(model, inputs)
    return F.cross_entropy(logits[labels >= 0], labels[labels >= 0]) + logits[:, -1].square().mean()


def standardised(model, inputs, engine):
    logits, _ = shifted(model, inputs)
    return ((logits - logits.mean()) / logits.std()).tanh().diff(dim=1).square().mean()


@pytest.mark.parametrize(
    "loss", [smoothed_and_weighted, masked_mean_with_a_z_loss, preference, selected_and_last, standardised]
)
def test_a_loss_of_the_users_own_sees_the_whole_sequence(ranks, loss):
    assert_parity(ranks(4), "ddp", 2, model_of("llama"), loss, kind="padded")


class Mixing(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how, self.gru = how, nn.GRU(12, 12, batch_first=True) if how == "scan" else None
        self.layer = {"convolution": nn.Conv1d(12, 12, 3, padding=1), "norm": nn.BatchNorm1d(12)}.get(how)

    def forward(self, x):
        if self.layer is not None:
            return self.layer(x.transpose(1, 2)).transpose(1, 2)
        if self.how == "shift":
            x = x.clone()
            x[:, 1:, :6] = x[:, :-1, 6:] * 2
            return x
        return self.gru(x)[0] if self.gru else x - x.mean(1, keepdim=True) + x.cumsum(1) / 9


@pytest.mark.parametrize("how", ["scan", "convolution", "norm", "shift", "sums"])
def test_a_layer_that_mixes_positions_in_another_way_is_right(ranks, how):
    model = functools.partial(Decoder, functools.partial(Mixing, how))
    assert_parity(ranks(4), "fsdp", 2, model, decoders_loss, kind="padded")


@pytest.mark.parametrize("how", ["option", "reentrant", "not reentrant"])
def test_recomputation_also_under_hooks_on_saved_tensors(ranks, how):
    def make():
        model = language_model("gpt2")
        if how != "option":
            model.gradient_checkpointing_enable({"use_reentrant": how == "reentrant"})
        return model

    def loss(*args):
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda one: one):
            return models_loss(*args)

    options = {"activation_checkpointing": how == "option"}
    assert_parity(ranks(4), "fsdp", 2, make, loss, options=options)


@pytest.mark.parametrize(("name", "precision"), [("fsdp", "bf16"), ("sharded_ddp", "fp16")])
def test_master_weights_end_near_one_process(backend, name, precision):
    pool, options = backend(2)
    options |= {"precision": precision, "master_weights": True, "scaler": {"init_scale": 256}}
    options["activation_checkpointing"] = name == "fsdp"
    assert_parity(pool, name, 2, model_of("llama"), options=options, atol=1e-3)


@pytest.mark.scripts
def test_lora(ranks):
    peft = pytest.importorskip("peft")

    def make():
        config = peft.LoraConfig(
            task_type="CAUSAL_LM", r=2, target_modules=["q_proj"], init_lora_weights=False
        )
        return peft.get_peft_model(language_model("llama"), config)

    assert_parity(ranks(2), "fsdp", 2, make)


@pytest.mark.scripts
def test_qlora(ranks, tmp_path):
    quantized = pytest.importorskip("tests.engines.quantized.models")
    quantized.write(tmp_path, vocab_size=VOCABULARY)
    assert_parity(ranks(2), "fsdp", 2, lambda: quantized.adapted(quantized.base(tmp_path, "nf4")), atol=1e-5)


@pytest.mark.parametrize(("name", "size", "experts"), [("fsdp", 2, 4), ("sharded_ddp", 4, 2), ("ddp", 2, 2)])
def test_expert_parallelism_on_the_same_ranks(ranks, name, size, experts):
    options = {"expert_parallel": {"size": experts}, "activation_checkpointing": name == "fsdp"}
    assert_parity(ranks(4), name, size, model_of("mixtral"), kind="padded", options=options)


@pytest.mark.parametrize("loop", ["fused", "skipping", "dense"])
@pytest.mark.scripts
def test_expert_parallelism_in_a_model_of_ones_own(ranks, loop):
    from tests.engines.expert_parallel.models import WIDTH, Mixture

    class Mixed(nn.Sequential):
        def forward(self, x):
            return self[2](self[1](self[0](x.flatten(0, 1)))[0]).view(x.shape)

    def make():
        return Decoder(lambda: Mixed(nn.Linear(12, WIDTH), Mixture(loop), nn.Linear(WIDTH, 12)))

    options = {"expert_parallel": {"size": 2}}
    assert_parity(ranks(4), "fsdp", 2, make, decoders_loss, kind="padded", options=options)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("fsdp", {"sharding": "hybrid", "shard_size": 2, "find_unused_parameters": True}),
        ("sharded_ddp", {"cpu_offload": True}),
        ("oss", {"overlap_all_gather": True}),
    ],
)
@pytest.mark.scripts
def test_the_engines_own_options(ranks, name, options):
    assert_parity(ranks(4), name, 2, Decoder, decoders_loss, kind="padded", options=options)


def test_a_hook_on_a_weight_sees_the_whole_sequences_gradient(ranks):
    def script(engine, ranks):
        model = engine.prepare(Decoder())
        model.head.weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        decoders_loss(model, batch("plain", 0, ranks), engine).backward()
        return model.head.weight.grad

    assert_parity(ranks(2), "ddp", 2, script=script)


def test_an_error_in_one_ranks_backward_reaches_all_and_they_go_on(ranks):
    def fail(gradient):
        raise MemoryError

    def script(engine, ranks):
        model, inputs = engine.prepare(Decoder()), batch("plain", 0, ranks)
        if engine.name != "plain":
            logits = model(engine.split_sequence(inputs["input_ids"], dim=1))
            if engine.rank == 1:
                logits.register_hook(fail)
            with pytest.raises(MemoryError if engine.rank else PeerError):
                engine.backward(logits.mean())
            model.zero_grad()
        engine.backward(decoders_loss(model, inputs, engine))
        return model.tokens.weight.grad

    assert_parity(ranks(2), "ddp", 2, script=script)


def test_a_forward_on_one_rank_alone_is_an_error_and_no_hang(ranks):
    def job():
        with started("ddp", 2, timeout=5) as engine:
            model = engine.prepare(language_model("llama"))
            with pytest.raises(ShardwiseError, match="must run each forward, also to evaluate"):
                engine.barrier() if engine.rank else model(**batch("plain", 0, [0]))

    ranks(2).run(job)


def test_dropout_differs_between_slices_and_repeats_in_recomputation(backend):
    pool, options = backend(2)

    def job():
        weights = []
        for recomputes in (False, True):
            with started("ddp", 2, activation_checkpointing=recomputes, **options) as engine:
                make = model_of("gpt2", attn_pdrop=0.3, resid_pdrop=0.3)
                weights.append(train(engine, [0], make))
                torch.manual_seed(engine.rank)
                kept = F.dropout(engine.split_sequence(torch.ones(1, 4, 64), dim=1)).tolist()[0]
                assert len(set(map(tuple, kept))) == 4
                assert len(set(engine.all_gather_object(torch.rand(1).item()))) == 1
        torch.testing.assert_close(*weights)

    pool.run(job)


def test_the_gradient_of_an_input_is_one_processs(ranks):
    def script(engine, ranks):
        model, embeddings = (
            engine.prepare(language_model("llama")),
            torch.randn(2, 19, 32, requires_grad=True),
        )
        loss = model(inputs_embeds=embeddings, labels=batch("plain", 0, ranks)["labels"]).loss
        return torch.autograd.grad(loss, embeddings)

    assert_parity(ranks(2), "ddp", 2, script=script)


@pytest.mark.parametrize("name", ["ddp", "fsdp"])
def test_evaluation_and_generate(ranks, name):
    def script(engine, ranks):
        model, inputs = engine.prepare(language_model("mistral")).eval(), batch("padded", 0, ranks)
        prompt = batch("plain", 1, ranks)["input_ids"]
        with torch.inference_mode():
            output = model(**inputs)
        with torch.no_grad():
            first = model(prompt, use_cache=True)
            cache = next(one for one in first.values() if not torch.is_tensor(one))
            later = model(prompt[:, :1], past_key_values=cache).logits
        assert type(output.logits) is torch.Tensor
        generated = [model.generate(prompt, max_new_tokens=3, use_cache=one) for one in (True, False)]
        return output.loss, output.logits, later, generated

    assert_parity(ranks(2), name, 2, script=script)


@pytest.mark.scripts
def test_a_checkpoint_resumes_under_another_split(ranks, tmp_path):
    def run(name, size, steps, load=None, save=None):
        with started(name, size) as engine:
            model = language_model("llama")
            model, optimizer = engine.prepare(model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9))
            if load:
                engine.load(tmp_path / load, model=model, optimizer=optimizer)
            for step in steps:
                shares = range(4)[engine.data_rank :: engine.data_world_size]
                model(**batch("padded", step, shares)).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
            if save:
                engine.save(tmp_path / save, model=model, optimizer=optimizer)
            return engine.full_state_dict(model)

    def job():
        run("fsdp", 2, [0], save="first")
        run("sharded_ddp", 4, [1], load="first", save="second")
        torch.testing.assert_close(
            run("oss", 1, [2], load="second"), run("ddp", 1, [0, 1, 2]), atol=2e-6, rtol=0
        )

    ranks(4).run(job)
