"""The loop written by hand."""

from shardwise.cli.run import Run
from shardwise.engines.engine import Engine


def train(run: Run, engine: Engine) -> None:
    model, optimizer = engine.prepare(run.model, run.optimizer)
    run.begin(engine)
    for inputs, targets in engine.prepare_loader(run.loader()):
        run.before_step()
        loss = engine.forward_backward(model, inputs, targets, run.loss)
        if run.recipe.clip_norm is not None:
            engine.clip_grad_norm(optimizer, run.recipe.clip_norm)
        engine.step(optimizer)
        engine.zero_grad(optimizer)
        if run.after_step(loss):
            break
