import pytest
import torch

from tests.engines.context_parallel.models import batch, language_model, models_loss, started

pytest.importorskip("transformers")


def saved_bytes(model, inputs):
    """Of the memory that autograd keeps, without the weights."""
    weights, saved = {one.untyped_storage() for one in model.parameters()}, set()

    def pack(tensor):
        saved.add(tensor.untyped_storage())
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        models_loss(model, inputs, None)
    return sum(one.nbytes() for one in saved - weights)


@pytest.mark.parametrize(
    ("architecture", "kind", "recomputes"),
    [
        ("llama", "plain", False),
        ("llama", "padded", False),
        ("llama", "plain", True),
        ("gpt2", "plain", False),
        ("mistral", "packed", False),
        ("gemma2", "plain", False),
        ("mixtral", "plain", False),
    ],
)
def test_a_rank_saves_its_share_of_the_activations(ranks, architecture, kind, recomputes):
    def job():
        model, inputs = language_model(architecture), batch(kind, 0, [0], length=256)
        if recomputes:
            model.gradient_checkpointing_enable()
        alone = saved_bytes(model, inputs)
        with started("ddp", 4) as engine:
            return saved_bytes(engine.prepare(model), inputs) / alone

    assert max(ranks(4).run(job)) <= 1.15 / 4
