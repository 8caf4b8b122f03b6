"""The loop written by hand."""

from shardwise.cli.run import Run
from shardwise.engines.engine import Engine


def train(run: Run, engine: Engine) -> None:
    run.before_prepare()
    model, optimizer = engine.prepare(run.model, run.optimizer)
    run.begin(engine, model)
    for _ in range(run.steps_left):
        run.steps.forward_backward()
        run.clip()
        engine.step(optimizer)
        engine.zero_grad(optimizer)
        if run.after_step():
            break
