"""Each private name of transformers, accelerate and PEFT that we lean on. A release that moves one fails here."""

import importlib
import inspect
import runpy
import sys

import pytest
import torch

from tests.engines.pretrained.models import build, transformers
from tests.plugins.transformers.tuning import make, rows
from tests.value_reads import ValueReads

accelerate = pytest.importorskip("accelerate")

from shardwise.plugins.transformers import ShardwiseTrainerMixin  # noqa: E402

#: Trainer's methods that the mixin overrides: their parameters, and the method that calls each.
OVERRIDDEN = {
    "_has_mixed_mesh_grads": ("model", "_clip_grad_norm"),
    "_load_best_model": ("", "_finalize_training"),
    "_load_from_checkpoint": ("resume_from_checkpoint model", "train"),
    "_maybe_log_save_evaluate": (
        "tr_loss grad_norm model trial epoch ignore_keys_for_eval start_time learning_rate",
        "_run_epoch",
    ),
    "_move_model_to_device": ("model device", "__init__"),
    "_save_checkpoint": ("model trial", "_maybe_log_save_evaluate"),
    "_track_num_input_tokens": ("inputs", "_run_epoch"),
}


def parameters_of(function):
    return " ".join(name for name in inspect.signature(function).parameters if name != "self")


@pytest.mark.parametrize("name", OVERRIDDEN)
def test_trainer_calls_the_method_that_the_mixin_overrides(name):
    parameters, caller = OVERRIDDEN[name]
    assert parameters_of(getattr(transformers.Trainer, name)) == parameters
    assert name in inspect.unwrap(getattr(transformers.Trainer, caller)).__code__.co_names


@pytest.mark.parametrize("release", ["4.56.2", "6.0.0.dev0"])
def test_a_release_outside_the_range_is_refused_at_import(monkeypatch, release):
    monkeypatch.setattr(sys.modules["transformers"], "__version__", release)
    with pytest.raises(ImportError, match=f"from 4.57 to 5.x, and this is {release}"):
        runpy.run_path(inspect.getfile(ShardwiseTrainerMixin))


def test_the_mixin_hides_no_other_private_method():
    private = {name for name in vars(transformers.Trainer) if name[0] == "_" and name[1] != "_"}
    assert private & set(dir(ShardwiseTrainerMixin)) == set(OVERRIDDEN)


def test_trainer_counts_the_targets_that_a_loss_will_see(tmp_path):
    batch = {"labels": torch.tensor([[5, 6, -100, 7]])}
    for architecture, shifts in (("llama", True), ("t5", False)):
        trainer = make(None, tmp_path, architecture)
        assert trainer._loss_shifts_labels is shifts
        assert trainer._get_num_items_in_batch([batch], "cpu") == 3 - shifts
        assert trainer._train_batch_size == 6


def test_the_arguments_keep_their_device_and_gpus_where_we_set_them(tmp_path):
    args = transformers.TrainingArguments(tmp_path, use_cpu=True)
    vars(args).update(_n_gpu=1, _setup_devices=torch.device("meta"))
    assert (args.n_gpu, args.device.type) == (1, "meta")


def test_accelerate_lists_what_it_has_prepared_and_the_loader_in_use(tmp_path):
    accelerator = make(None, tmp_path).accelerator
    model = torch.nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    scheduler, loader = torch.optim.lr_scheduler.StepLR(optimizer, 1), torch.utils.data.DataLoader([0])
    prepared = accelerator.prepare(model, optimizer, scheduler, loader)
    accelerator.register_for_checkpointing(model)
    accelerator.register_save_state_pre_hook(print)
    accelerator.register_load_state_pre_hook(repr)
    lists = ("_models", "_optimizers", "_schedulers", "_dataloaders", "_custom_objects")
    assert [getattr(accelerator, name) for name in lists] == [[one] for one in (*prepared, model)]
    assert [*accelerator._save_model_state_pre_hook.values()] == [print]
    assert [*accelerator._load_model_state_pre_hook.values()] == [repr]
    accelerate.state.GradientState()._add_dataloader(loader)
    assert accelerator.gradient_state.active_dataloader is loader
    accelerate.state.GradientState()._remove_dataloader(loader)
    assert accelerator.gradient_state.active_dataloader is not loader


@pytest.mark.parametrize(
    ("module", "name", "parameters"),
    [
        (
            "transformers.conversion_mapping",
            "get_model_conversion_mapping",
            "model key_mapping hf_quantizer add_legacy",
        ),
        (
            "transformers.core_model_loading",
            "rename_source_key",
            "source_key weight_renamings weight_converters base_model_prefix meta_state_dict reverse",
        ),
        (
            "transformers.core_model_loading",
            "WeightConverter.add_tensor",
            "target_key source_key source_pattern future",
        ),
        ("transformers", "PreTrainedModel._adjust_missing_and_unexpected_keys", "loading_info"),
        ("transformers", "PreTrainedModel._init_weights", "module"),
        ("peft", "PromptEmbedding._load_adapter_state_dict", "state_dict"),
        ("trl", "DPOTrainer.compute_ref_log_probs", "model inputs"),
    ],
)
def test_a_function_keeps_its_parameters(module, name, parameters):
    pytest.importorskip(module.partition(".")[0])
    found = importlib.import_module(module)
    for part in name.split("."):
        found = getattr(found, part)
    assert parameters_of(found) == parameters


def test_a_model_remembers_how_its_folder_named_the_weights(tmp_path):
    build("gpt_neox").save_pretrained(tmp_path)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert [one.target_patterns for one in model._weight_conversions] == [["lm_head."]]
    assert hasattr(model, "_keys_to_ignore_on_save")


@pytest.mark.parametrize("engine", ["sharded_ddp", "fsdp"])
def test_a_step_adds_no_read_from_the_device(ranks, tmp_path, engine):
    def job():
        batch = {key: torch.tensor([values] * 2) for key, values in rows(2)[1].items()}
        args = {"max_steps": 30, "gradient_accumulation_steps": 1, "bf16": True}
        trainer = make(
            engine, tmp_path, args=args, train_dataset=rows(200), data_collator=lambda _: dict(batch)
        )
        reads = ValueReads(*batch.values())

        class Watch(transformers.TrainerCallback):
            def on_step_end(self, args, state, control, **kwargs):
                if state.global_step == 27:  # the engine compares the ranks' weights in the first steps
                    reads.__enter__()
                elif state.global_step == 29:
                    reads.__exit__(None, None, None)

        trainer.add_callback(Watch)
        with trainer.engine:
            trainer.train()
        return reads.ours, bool(reads.all)

    assert ranks(2).run(job) == [([], True)] * 2
