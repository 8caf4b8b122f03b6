"""`shardwise train finetune`: from a Hugging Face folder and a user's file to a folder for from_pretrained."""

import json
import shutil
import subprocess
import sys

import pytest
import torch

from shardwise.cli import main
from shardwise.cli.batches import batch_loader
from shardwise.cli.objective import Objective
from shardwise.cli.output import Output
from shardwise.cli.recipe import read_recipe
from shardwise.demo import Documents, pad
from tests.cli.test_train import train

transformers = pytest.importorskip("transformers")
pytest.importorskip("peft")

RECORDS = [{"prompt": f"{n} + {n} é", "completion": f" = {2 * n}" + "!" * (n % 5)} for n in range(20)]
JSONL = "".join(f"{json.dumps(record, ensure_ascii=False)}\n" for record in RECORDS)
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}{{ 'a:' if add_generation_prompt }}"
)


@pytest.fixture(scope="module")
def tokenizer():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    letters = sorted(pre_tokenizers.ByteLevel.alphabet())
    bytewise = Tokenizer(models.BPE({letter: at for at, letter in enumerate(letters)}, []))
    bytewise.pre_tokenizer, bytewise.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=bytewise, eos_token="<end>", chat_template=TEMPLATE
    )


@pytest.fixture(scope="module")
def job(tmp_path_factory, tokenizer):
    folder = tmp_path_factory.mktemp("start")
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=257, initializer_range=0.2, tie_word_embeddings=True, **sizes
    )
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    (folder / "sums.jsonl").write_text(JSONL, encoding="utf-8")
    files = f"pretrained={folder}", f"data.path={folder / 'sums.jsonl'}"
    return ["finetune", *files, "steps=3", "log_every=1", "data.holdout=0.2", "optimizer.lr=0.01"]


def losses(folder):
    rows = Output(folder).rows()
    return [*(row["loss"] for row in rows), rows[-1]["validation_loss"]]


def validation_loss(folder, job):
    """Of an exported folder, with the tokenizer that is in it."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    held_out = Documents(job[2].partition("=")[2], folder, split="validation", holdout=0.2)
    return model(**pad(list(held_out))).loss.item()


@pytest.fixture(scope="module")
def alone(job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    assert (
        main(["train", *job, "devices=1", "engine=single", "microbatch_size=null", f"output={folder}"]) == 0
    )
    return folder


@pytest.mark.parametrize(("host", "engine"), [("plain", "oss"), ("lightning", "fsdp"), ("catalyst", "fsdp")])
def test_lora_on_three_ranks_follows_one_and_exports_what_it_validated(
    ranks, job, alone, tmp_path, host, engine
):
    ranks(3).run(train, *job, f"host={host}", f"engine={engine}", f"output={tmp_path}")
    assert losses(tmp_path) == pytest.approx(losses(alone), abs=1e-4)
    assert validation_loss(tmp_path / "model", job) == pytest.approx(losses(alone)[-1], abs=1e-4)


def test_export_merges_the_adapters_of_a_checkpoint(job, alone, tmp_path):
    assert main(["export", str(alone / "checkpoints/best"), str(tmp_path / "merged"), "--merge"]) == 0
    assert not (tmp_path / "merged/adapter_config.json").exists()
    assert validation_loss(tmp_path / "merged", job) == pytest.approx(losses(alone)[-1], abs=1e-4)


def test_all_weights_start_as_the_folders_and_are_exported(ranks, job, alone, tmp_path):
    ranks(2).run(train, *job, "lora=null", "engine.activation_checkpointing=true", f"output={tmp_path}")
    start = validation_loss(job[1].partition("=")[2], job)
    assert losses(tmp_path)[0] == pytest.approx(losses(alone)[0], abs=1e-5)
    assert validation_loss(tmp_path / "model", job) == pytest.approx(losses(tmp_path)[-1], abs=1e-4)
    assert losses(tmp_path)[-1] < start - 0.1
    assert json.loads((tmp_path / "model/config.json").read_text())["use_cache"]


@pytest.mark.parametrize(
    ("host", "settings"),
    [("lightning", "engine.master_weights=true lora=null"), ("plain", "model.dtype=bf16")],
)
def test_16_bits_stay_near_fp32(ranks, job, alone, tmp_path, host, settings):
    ranks(2).run(
        train, *job, "engine.precision=bf16", f"host={host}", *settings.split(), f"output={tmp_path}"
    )
    assert losses(tmp_path)[0] == pytest.approx(losses(alone)[0], abs=0.02)
    assert validation_loss(tmp_path / "model", job) == pytest.approx(losses(tmp_path)[-1], abs=0.05)


@pytest.mark.parametrize("kind", ["mamba2", "ministral"])
def test_model_is_built_as_transformers_builds_it(job, tmp_path, kind):
    sizes = {"vocab_size": 20, "hidden_size": 16, "num_hidden_layers": 2}
    if kind == "mamba2":  # whose config holds an infinity
        sizes |= {"num_heads": 4, "head_dim": 8, "n_groups": 1, "state_size": 4, "chunk_size": 4}
    else:
        sizes |= {
            "intermediate_size": 8,
            "num_attention_heads": 2,
            "num_key_value_heads": 2,
            "head_dim": 8,
            "sliding_window": 2,
        }
        sizes |= {"layer_types": ["full_attention", "sliding_attention"]}
    transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **sizes)
    ).save_pretrained(tmp_path)
    config = tmp_path / "config.json"
    config.write_text(config.read_text().replace("inistral", "istral"))  # as the published ones say
    ids, theirs = torch.arange(8)[None], transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    ours = read_recipe(job[:1], [f"pretrained={tmp_path}", job[2], "lora=null"]).build_model()
    assert type(ours) is type(theirs)
    torch.testing.assert_close(ours(ids).logits, theirs(ids).logits)


def test_export_has_every_chat_template(job, tokenizer, tmp_path, monkeypatch):
    start = shutil.copytree(job[1].partition("=")[2], tmp_path / "start")
    monkeypatch.setattr(tokenizer, "chat_template", {"default": TEMPLATE, "tool_use": "tools"})
    tokenizer.save_pretrained(start)
    assert (
        main(["train", *job, f"pretrained={start}", "devices=1", "steps=1", f"output={tmp_path / 'run'}"])
        == 0
    )
    assert (
        transformers.AutoTokenizer.from_pretrained(tmp_path / "run/model").chat_template
        == tokenizer.chat_template
    )


def reviews():
    return [{"input_ids": [1 + at % 3] * (2 + at % 4), "labels": at % 3} for at in range(9)]


def test_another_class_gets_a_new_head_that_lora_trains_and_exports(job, tmp_path):
    head = {"_target_": "transformers.AutoModelForSequenceClassification", "num_labels": 3, "pad_token_id": 0}
    data = {"_target_": f"{__name__}.reviews"}
    config = {"engine": "single", "model": head, "data": data, "validation": {"data": data}, "lora": True}
    config |= {"collate": {"_target_": "shardwise.demo.pad"}, "optimizer": {"_target_": "torch.optim.Adam"}}
    (tmp_path / "a.json").write_text(json.dumps(config))
    with pytest.warns(UserWarning, match="Left unfilled: score.weight"):
        assert main(["train", str(tmp_path / "a.json"), job[1], "steps=2", f"output={tmp_path / 'run'}"]) == 0
    assert main(["export", str(tmp_path / "run"), str(tmp_path / "merged"), "--merge"]) == 0
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path / "merged")
    assert model(**pad(reviews())).loss.item() == pytest.approx(losses(tmp_path / "run")[-1], abs=1e-5)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("lora.rank=4", "Unknown key 'lora.rank'"),
        ("model.hiden_size=4", "Did you mean 'hidden_size'"),
        ("model._target_=torch.nn.Linear", "must be a class of transformers"),
        ("data.length=4", "gives 0 samples"),
    ],
)
def test_bad_settings_are_named_and_leave_nothing(job, capsys, tmp_path, override, message):
    assert main(["train", *job, "devices=1", override, f"output={tmp_path / 'run'}"]) == 2
    assert message in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_packing_ends_on_the_same_weights_in_fewer_rows(ranks, job, alone, tmp_path):
    ranks(2).run(train, *job, "packing=true", "microbatch_size=4", "data.length=40", f"output={tmp_path}")
    assert losses(tmp_path) == pytest.approx(losses(alone), abs=1e-4)
    recipes = [read_recipe(job[:1], [*job[1:], f"data.packing={packing}"]) for packing in ("false", "true")]
    plain, packed = (next(batch_loader(recipe, recipe.build_data())) for recipe in recipes)
    assert len(packed["input_ids"]) == 1
    for batch in (plain, packed):
        counted = Objective(recipes[0], torch.nn.Identity()).microbatch(batch, 8).tokens
        assert counted == packed["input_ids"].numel() < plain["input_ids"].numel()


def test_packing_is_refused_for_a_model_that_reads_across_documents(job, tokenizer, tmp_path, capsys):
    torch.manual_seed(0)
    config = transformers.BloomConfig(vocab_size=257, hidden_size=16, n_layer=1, n_head=2)
    transformers.BloomForCausalLM(config).save_pretrained(tmp_path / "bloom")
    tokenizer.save_pretrained(tmp_path / "bloom")
    settings = [f"pretrained={tmp_path / 'bloom'}", "devices=1", "packing=true", f"output={tmp_path / 'run'}"]
    assert main(["train", *job, *settings]) == 2
    assert "lets one document of a row see another" in capsys.readouterr().err


@pytest.mark.scripts
def test_the_example_fine_tunes_its_hub_model_with_one_command(tmp_path):
    (tmp_path / "sums.jsonl").write_text(JSONL, encoding="utf-8")
    short = ["steps=4", "batch_size=4", "optimizer.lr=2e-3", "validation.every=2", "engine=ddp"]
    command = [sys.executable, "-m", "shardwise", "train", "finetune", "data.path=sums.jsonl", *short]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    first, last = (row["validation_loss"] for row in Output(tmp_path / "runs/finetune-1").rows()[1:])
    assert last < first
    assert (tmp_path / "runs/finetune-1/model/adapter_model.safetensors").is_file()
