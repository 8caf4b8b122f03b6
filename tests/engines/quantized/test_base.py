"""A frozen base of 4 or 8 bits trains, saves and loads as in one process, and `fsdp` shards it."""

import copy
import gc

import pytest
import torch
from torch import nn

from shardwise import CheckpointError, ConfigError, ShardwiseError
from shardwise.engines.modules import quantized
from shardwise.plugins.transformers import quantize, save_pretrained
from tests.engines.pretrained.models import auto_class, build, engine_of, transformers
from tests.engines.quantized.models import (
    KINDS,
    adapted,
    assert_same,
    base,
    exact,
    logits,
    peft,
    sgd,
    tokens,
    train,
    write,
)

bnb = pytest.importorskip("bitsandbytes")
pytestmark = pytest.mark.filterwarnings("ignore:.*(fan_in_fan_out|MatMul8bitLt|Merge lora)")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write(tmp_path_factory.mktemp("llama"))


def assert_close(actual, expected, tolerance=2e-6):
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("name", "kind", "options"),
    [
        ("ddp", "int8", {}),
        ("oss", "stored as floats", {}),
        ("sharded_ddp", "double", {}),
        ("fsdp", "nf4", {"sharding": "grad_op", "cpu_offload": True}),
        ("fsdp", "double", {"activation_checkpointing": True}),
        ("fsdp", "stored as floats", {"find_unused_parameters": True}),
        ("fsdp", "int8", {"wrap": ["Linear8bitLt"], "activation_checkpointing": True}),
    ],
)
def test_qlora_trains_and_generates_as_one_process(ranks, folder, name, kind, options):
    def generated(model):
        return model.eval().generate(input_ids=tokens(9), max_new_tokens=2, do_sample=False)

    def job():
        with engine_of(name, **options) as engine:
            model = adapted(base(folder, kind))
            train(*engine.prepare(model, sgd(model)), engine)
            results = engine.full_state_dict(model), logits(copy.deepcopy(model)), generated(model)
            if name == "fsdp":
                with pytest.raises(ShardwiseError, match="release"):
                    model.merge_adapter()
            engine.release(model)
            return *results, logits(model.merge_and_unload().train())

    expected = train(model := adapted(exact(base(folder, kind))), sgd(model))
    state, of_copy, text, merged = ranks(3).run(job)[0]
    assert_same(state, expected.state_dict())
    assert_close(of_copy, logits(expected), 1e-5)
    assert text.equal(generated(expected))
    assert_close(merged, logits(expected.merge_and_unload().train()), 0.05)  # some codes round the other way


@pytest.mark.parametrize(
    ("name", "kind", "options"),
    [
        ("oss", "bf16", {}),
        ("sharded_ddp", "stored as floats", {"master_weights": True}),
        ("fsdp", "stored as floats", {"master_weights": True}),
        ("fsdp", "bf16", {"param_dtype": "bf16"}),
        ("fsdp", "int8", {"master_weights": True}),
    ],
)
def test_mixed_precision_casts_neither_codes_nor_scales(ranks, tmp_path, name, kind, options):
    write(tmp_path, "gpt2")  # which has biases, and bitsandbytes casts those in forward

    def job():
        with engine_of(name, precision="bf16", **options) as engine:
            model = adapted(base(tmp_path, kind))
            train(*engine.prepare(model, sgd(model)), engine)
            return engine.full_state_dict(model), engine.full_state_dict(model, dtype=torch.bfloat16)

    expected = train(model := adapted(base(tmp_path, kind)), sgd(model), precision=torch.bfloat16)
    for state in ranks(3).run(job)[0]:
        assert_same(state, expected.state_dict(), 0.01)


@pytest.mark.parametrize("saved", [False, True])
@pytest.mark.parametrize(("name", "kind"), [("ddp", "nf4"), ("fsdp", "double"), ("fsdp", "stored as floats")])
def test_a_base_that_an_evaluation_has_repacked_keeps_its_values_and_trains(ranks, folder, name, kind, saved):
    def job():
        model = base(folder, kind)
        for layer in quantized.layers(model):  # as its forward does where the CPU has AVX512-BF16
            weight, layer.support_avx512bf16_for_cpu = layer.weight, True
            weight.data, _ = bnb.functional._convert_weight_packed_for_cpu(weight.data, weight.quant_state)
        if saved:
            model.state_dict()
        with engine_of(name) as engine:
            model = adapted(model)
            return logits(train(*engine.prepare(model, sgd(model)), engine).eval())

    expected = train(model := adapted(exact(base(folder, kind))), sgd(model))
    assert_close(ranks(3).run(job)[0], logits(expected), 0.02)  # repacking has rounded the scales to bf16


def test_dora_reads_the_gathered_codes(ranks, folder):
    kind = "nf4"

    def job():
        with engine_of("fsdp") as engine:
            model = adapted(base(folder, kind), use_dora=True)
            train(*engine.prepare(model, sgd(model)), engine)
            return engine.full_state_dict(model)

    expected = train(model := adapted(base(folder, kind), use_dora=True), sgd(model))
    assert_same(ranks(3).run(job)[0], expected.state_dict())


@pytest.mark.parametrize("kind", ["nf4", "double", "int8"])
@pytest.mark.parametrize("meta", [False, True])
def test_a_rank_holds_its_share_of_codes_and_scales(ranks, tmp_path, kind, meta):
    folder = write(tmp_path, intermediate_size=2048)

    def held():
        gc.collect()
        plain = (one for one in gc.get_objects() if issubclass(type(one), torch.Tensor))
        kinds = torch.Tensor, nn.Parameter, bnb.nn.Params4bit, bnb.nn.Int8Params
        storages = [one.untyped_storage() for one in plain if type(one) in kinds and not one.is_meta]
        return sum({one.data_ptr(): one.nbytes() for one in storages}.values())

    def job():
        with engine_of("fsdp", transport="network") as engine:
            before = held()
            model = engine.prepare(base(folder, kind, meta=meta).requires_grad_(False))
            engine.load(folder, model=model)
            logits(model)
            return held() - before

    whole = base(folder, kind)
    share = (
        sum(one.nbytes for one in (*whole.parameters(), *map(quantized.scales, quantized.layers(whole)))) / 3
    )
    for nbytes in ranks(3).run(job):
        assert 0.95 * share <= nbytes <= 1.1 * share


@pytest.mark.parametrize(
    ("name", "architecture", "kind"),
    [*(("fsdp", "llama", kind) for kind in KINDS), ("fsdp", "gpt2", "double"), ("oss", "gpt2", "int8")],
)
def test_a_folder_is_quantized_as_from_pretrained_does_it(ranks, tmp_path, name, architecture, kind):
    """And what is saved of it is a quantized folder, which loads into shards in turn."""
    expected = exact(base(write(tmp_path / "dense", architecture), kind))

    def job():
        states = []
        for source in ("dense", "quantized"):
            with engine_of(name) as engine:
                model = engine.prepare(base(tmp_path / "dense", kind, meta=True))
                engine.load(tmp_path / source, model=model)
                save_pretrained(engine, model, tmp_path / "quantized")
                states.append((engine.full_state_dict(model), logits(model.eval())))
        return states

    for state, output in ranks(3).run(job)[0]:
        torch.testing.assert_close(dict(state), dict(expected.state_dict()), rtol=0, atol=0, equal_nan=True)
        assert_close(output, logits(expected))
    saved = exact(auto_class("llama").from_pretrained(tmp_path / "quantized", dtype=torch.float32))
    assert_close(logits(saved), logits(expected))


@pytest.mark.parametrize("settings", [{}, {"use_dora": True}])
def test_an_adapter_on_the_meta_device_starts_as_the_quantized_model(ranks, folder, settings):
    def job():
        with engine_of("fsdp") as engine:
            with torch.device("meta"):
                model = adapted(base(folder, "double", meta=True), init_lora_weights=True, **settings)
            engine.prepare(model)
            with pytest.raises(ShardwiseError, match="has no weights yet"):
                logits(model)
            engine.load(folder, model=model)
            return logits(model)

    assert_close(ranks(3).run(job)[0], logits(exact(base(folder, "double"))), 1e-5)


@pytest.mark.parametrize(
    ("first", "second", "kind"), [("fsdp", "fsdp", "double"), ("fsdp", "ddp", "int8"), ("oss", "fsdp", "fp4")]
)
def test_a_checkpoint_brings_its_own_base_to_other_ranks(ranks, folder, tmp_path, first, second, kind):
    def begin():
        with engine_of(first) as engine:
            model = adapted(base(folder, kind))
            model, optimizer = engine.prepare(model, sgd(model))
            engine.save(tmp_path / "run", model=train(model, optimizer, engine, [0]), optimizer=optimizer)

    def finish():
        with engine_of(second) as engine:
            model = adapted(base(folder, kind, meta=True))
            model, optimizer = engine.prepare(model, sgd(model))
            engine.load(tmp_path / "run", model=model, optimizer=optimizer)
            save_pretrained(engine, train(model, optimizer, engine, [1]), tmp_path / "adapter")
            return engine.full_state_dict(model)

    ranks(3).run(begin)
    expected = train(model := adapted(base(folder, kind)), sgd(model))
    assert_same(ranks(2).run(finish)[0], expected.state_dict())
    again = peft.PeftModel.from_pretrained(base(folder, kind), tmp_path / "adapter").train()
    assert_close(logits(again), logits(expected), 1e-5)


@pytest.mark.parametrize("name", ["ddp", "fsdp", "pipeline"])
def test_layers_built_by_hand_start_from_rank_zero(ranks, tmp_path, name):
    def layers(seed):
        torch.manual_seed(seed)
        frozen = bnb.nn.LinearNF4(64, 64), bnb.nn.Linear8bitLt(64, 64, has_fp16_weights=False)
        return nn.Sequential(nn.Linear(5, 64), frozen[0], nn.Tanh(), frozen[1], nn.Linear(64, 3))

    inputs, targets = torch.randn(6, 5), torch.randn(6, 3)

    def job():
        with engine_of(name) as engine:
            model = layers(engine.rank)
            model, optimizer = engine.prepare(model, sgd(model))
            own = [one.chunk(engine.data_world_size)[engine.data_rank] for one in (inputs, targets)]
            engine.forward_backward(model, *own, nn.functional.mse_loss)
            optimizer.step()
            engine.save(tmp_path, model=model)
            engine.load(tmp_path, model=model)
            state = engine.full_state_dict(model)
            alone = model[1](torch.ones(1, 64)) if name == "fsdp" else None
            engine.release(model)
            return state, alone, model(inputs).detach()

    expected = layers(0).to("cpu")
    nn.functional.mse_loss(expected(inputs), targets).backward()
    sgd(expected).step()
    results = ranks(2).run(job)
    assert_close(dict(results[0][0]), dict(expected.state_dict()))
    for _, alone, output in results:
        assert_close(output, expected(inputs))
        assert alone is None or alone.allclose(expected[1](torch.ones(1, 64)), atol=1e-6)


def test_codes_never_load_into_a_model_that_is_quantized_otherwise(folder, tmp_path):
    base(folder, "nf4").save_pretrained(tmp_path / "folder")
    with engine_of("single") as engine:
        engine.save(tmp_path / "run", model=engine.prepare(base(folder, "nf4")))
        others = [base(folder, kind) for kind in ("fp4", "double", "int8", "stored as floats")]
        for model in (*others, auto_class("llama").from_pretrained(folder)):
            before = logits(engine.prepare(model))
            for source in ("folder", "run"):
                with pytest.raises(CheckpointError, match=r"quantized|another model"):
                    engine.load(tmp_path / source, model=model, strict=False)
            assert logits(model).equal(before)


def test_tensor_parallel_refuses_a_quantized_layer(ranks, folder):
    def job():
        with (
            engine_of("ddp", tensor_parallel={"size": 2}) as engine,
            pytest.raises(ConfigError, match="is quantized"),
        ):
            engine.prepare(adapted(base(folder, "nf4")))

    ranks(2).run(job)


def test_torchaos_weights_are_refused_by_name(ranks):
    pytest.importorskip("torchao")

    def job():
        from torchao.quantization import Int8WeightOnlyConfig, quantize_

        quantize_(model := nn.Sequential(nn.Linear(8, 8)), Int8WeightOnlyConfig())
        with engine_of("fsdp") as engine, pytest.raises(ShardwiseError, match=r"'0\.weight' .* of torchao"):
            engine.prepare(model)

    ranks(2).run(job)


@pytest.mark.parametrize(
    ("model", "config", "cause"),
    [
        (lambda: build("llama"), "nf4", "has weights"),
        (lambda: quantize(build("llama", device="meta"), "int8"), "nf4", "quantized already"),
        (lambda: adapted(build("llama", device="meta")), "nf4", "Quantize first"),
        (lambda: build("llama", device="meta"), "nf8", "nf4"),
        (lambda: build("llama", device="meta"), {"quant_method": "gptq"}, "BitsAndBytesConfig"),
        (lambda: build("llama", device="meta"), transformers.BitsAndBytesConfig(), "load_in_4bit"),
    ],
)
def test_quantize_refuses(model, config, cause):
    with pytest.raises(ConfigError, match=cause):
        quantize(model(), config)
