"""`shardwise plan`."""

import json
import re
import subprocess
import sys

import pytest
import torch
import yaml

import shardwise
from shardwise.cli import main
from tests.cli.reference import TASK

MEASURED = """
import re, sys
from shardwise.cli import main
status = main(sys.argv[1:])
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1], file=sys.stderr)
sys.exit(status)
"""


@pytest.fixture
def output(capsys):
    def run(*words):
        assert main(["plan", *words, "--traceback"]) == 0
        return capsys.readouterr().out

    return run


def test_json_is_keyed_by_engine_and_has_the_zero_papers_figures(output):
    words = [
        "--params",
        "7.5e9",
        "--world-size",
        "64",
        "--layout",
        "mixed-adam",
        "--memory",
        "24GB",
        "--json",
    ]
    figures = json.loads(output(*words))
    states = {name: float(f"{one['state_bytes'] / 1e9:.3g}") for name, one in figures.items()}
    assert states == {"ddp": 120, "oss": 31.4, "sharded_ddp": 16.6, "fsdp": 1.88}
    verdicts = [(one["fits"], one["best"]) for one in figures.values()]
    assert verdicts == [(False, False), (False, False), (True, True), (True, False)]


@pytest.mark.scripts
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.cold
def test_seven_billion_parameters_on_64_ranks_are_traced_without_being_allocated():
    model = ["model.blocks=35", "model.width=4096", "model.heads=32", "model.context=2048", "batch_size=64"]
    command = [sys.executable, "-c", MEASURED, "plan", "gpt", *model, "--world-size", "64", "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    figures = json.loads(done.stdout)
    assert figures["ddp"]["parameter_bytes"] == pytest.approx(4 * 7e9, rel=0.01)
    assert figures["fsdp"]["state_bytes"] == pytest.approx(16 * 7e9 / 64, rel=0.01)
    # A block keeps 16 tensors of the size of its input.
    assert figures["fsdp"]["activation_bytes"] == pytest.approx(35 * 16 * 2048 * 4096 * 4, rel=0.05)
    if torch.version.cuda is None:  # CUDA's libraries alone take more
        assert int(done.stderr.split()[-1]) < 400 * 1024


def test_the_yaml_to_paste_selects_the_engine_that_fits_with_the_configs_options(output):
    large = ["model.blocks=8", "model.width=1024", "model.context=8", "engine.precision=bf16"]
    text = output("gpt", *large, "--world-size", "12", "--memory", "0.9GB")
    block = yaml.safe_load(text[text.index("engine:") :])
    assert block == {"engine": {"name": "sharded_ddp", "precision": "bf16"}}
    assert shardwise.from_config(block).name == "sharded_ddp"
    bars = {line.split()[0]: line for line in text.splitlines() if "█" in line}
    assert bars["ddp"].endswith("too large")
    assert bars["fsdp"].endswith("fits")
    assert bars["ddp"].count("█") > bars["oss"].count("█") > bars["sharded_ddp"].count("█")


def remedies_in(text):
    return re.findall(r"(?m)^  (.+): (\w+) needs", text)


@pytest.mark.parametrize(
    ("question", "expected"),
    [
        ("--params 7e9 --world-size 8 --memory 8GB", ["engine.cpu_offload=true", "--world-size 32"]),
        ("gpt model.blocks=2 --world-size 2 --memory 6MB", ["--microbatch-size", "--world-size"]),
    ],
)
def test_when_nothing_fits_it_names_the_changes_after_which_something_does(output, question, expected):
    text = output(*question.split())
    assert "Nothing fits" in text
    assert all(any(change in words for words, _ in remedies_in(text)) for change in expected)
    for words, engine in remedies_in(text):
        assert json.loads(output(*question.split(), *words.split(), "--json"))[engine]["fits"]


def test_changes_that_fit_only_together_are_named_together_and_others_not_at_all(output):
    text = output("--params", "7e9", "--world-size", "1024", "--memory", "1MB")
    assert text.rstrip().endswith("No planned change helps.")
    text = output("--params", "7e9", "--world-size", "8", "--memory", "2.5GB")
    assert remedies_in(text) == [
        ("engine.precision=bf16 engine.master_weights=true engine.cpu_offload=true", "fsdp")
    ]


def test_a_tight_fit_comes_with_what_would_leave_the_headroom(output):
    question = ["--params", "7e9", "--world-size", "8"]
    peak = json.loads(output(*question, "--json"))["fsdp"]["peak_bytes"]
    question += ["--memory", str(peak + 10**8)]
    figures = json.loads(output(*question, "--json"))["fsdp"]
    assert (figures["fits"], figures["tight"]) == (True, True)
    assert [(one["fits"], one["tight"]) for one in figures["remedies"]][-1] == (True, False)
    assert "fsdp fits, but leaves only 100 MB free" in output(*question)
    assert "tight" not in output(*question, "--headroom", "50MB")


@pytest.fixture
def llama(tmp_path):
    pytest.importorskip("transformers")
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 1000, **sizes}
    (tmp_path / "config.json").write_bytes(json.dumps(config, indent=2).encode("utf-16"))
    return tmp_path


def test_a_model_folder_needs_no_weights_and_activations_follow_the_tokens(output, llama):
    def figures(source, *words):
        return json.loads(output(str(source), "--world-size", "4", "--json", *words))["ddp"]

    short = figures(llama, "--sequence-length", "128")
    parameters = 2 * 1000 * 512 + 2 * (4 * 512 * 512 + 3 * 512 * 1024) + 5 * 512
    assert short["parameter_bytes"] == pytest.approx(4 * parameters, abs=1000)
    long = figures(llama / "config.json", "--sequence-length", "256", "--microbatch-size", "3")
    assert long["activation_bytes"] == pytest.approx(6 * short["activation_bytes"], rel=0.1)
    pytest.importorskip("peft")
    adapted = figures(llama, "lora.r=4", "model.dtype=bf16", "--no-activations")
    assert adapted["state_bytes"] == pytest.approx(2 * parameters, rel=0.05)


def test_a_mixture_of_experts_keeps_activations_for_each_expert_that_a_token_takes(output, llama):
    config = json.loads((llama / "config.json").read_bytes()) | {
        "model_type": "mixtral",
        "num_key_value_heads": 4,
    }
    (llama / "config.json").write_text(json.dumps(config | {"architectures": None}))
    one, three = (
        json.loads(output(str(llama), "--seq-len", "4096", "--json", f"model.num_experts_per_tok={count}"))[
            "fsdp"
        ]
        for count in (1, 3)
    )
    assert three["activation_bytes"] - one["activation_bytes"] > 2 * 2 * 4096 * 3 * 1024 * 4


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "config.json: cannot be read"),
        ("{", "not valid JSON"),
        ('{"model_type": "x"}', "no model_type 'x'"),
    ],
)
def test_a_folder_without_a_known_model_is_refused(capsys, llama, content, message):
    (llama / "config.json").unlink() if content is None else (llama / "config.json").write_text(content)
    assert main(["plan", str(llama)]) == 2
    assert message in capsys.readouterr().err


def test_the_ranks_and_the_budget_default_to_the_configs(output):
    text = output(TASK, "devices=3", "engine.name=auto", "engine.memory=1GB", "--no-activations")
    assert "on 3 ranks" in text
    assert text.endswith("engine:\n  name: ddp\n")


def reads_a_value():
    return torch.nn.Linear(5, int(torch.tensor([2.0]).sum()))


def test_a_model_that_needs_real_tensors_to_be_built_is_still_planned(capsys):
    assert main(["plan", TASK, f"model._target_={__name__}.reads_a_value", "--json"]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out)["ddp"]["parameter_bytes"] == 4 * 12
    assert "it was allocated" in err


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "No config given"),
        ("--params 7e9", "--world-size 8"),
        ("gpt --params 7e9", "only one"),
        ("gpt --world-size 0", "at least 1"),
        ("gpt --world-size 64", "batch_size=64"),
        ("gpt --sequence-length 8", "for a Hugging Face folder"),
        ("gpt --microbatch-size 0", "at least 1"),
        ("gpt --memory 24", "24GB"),
        ("gpt model.width=7", "does not split"),
    ],
)
def test_bad_input_is_one_line_and_status_two(capsys, words, message):
    assert main(["plan", *words.split()]) == 2
    assert message in capsys.readouterr().err


def test_help_has_an_example(capsys):
    with pytest.raises(SystemExit):
        main(["plan", "--help"])
    assert "example:\n  shardwise plan gpt" in capsys.readouterr().out


def assert_each_remedy_fits(output, *question):
    found = remedies_in(output(*question))
    for words, engine in found:
        assert json.loads(output(*question, *words.split(), "--json"))[engine]["fits"]
    return [words for words, _ in found]


@pytest.mark.scripts
def test_a_sequence_too_long_for_one_rank_is_cut(output, llama):
    question = str(llama), "--world-size", "4", "--sequence-length", "128000", "--memory", "1.5GB"
    (words,) = assert_each_remedy_fits(
        output, *question, "model.num_hidden_layers=1", "engine.precision=bf16"
    )
    assert "engine.context_parallel.size=4" in words


def test_a_model_too_large_to_train_is_offered_fewer_bits(output, llama):
    pytest.importorskip("bitsandbytes")
    question = str(llama), "--world-size", "2", "--no-activations", "--memory", "70MB"
    found = assert_each_remedy_fits(output, *question, "model.num_hidden_layers=3")
    assert {"lora=true quantize=nf4", "optimizer._target_=bitsandbytes.optim.AdamW8bit"} <= set(found)
