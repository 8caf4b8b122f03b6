# catalyst-run --config examples/catalyst_run.yaml
# Trains the bundled byte-level GPT on a few passages of Python's manual.

# Only for short names such as ShardwiseEngine. Dotted ones need no import.
plugin:
  _target_: importlib.import_module
  _mode_: call
  name: shardwise.plugins.catalyst

runner:
  _target_: catalyst.runners.SupervisedRunner
  model:
    _var_: model
    _target_: shardwise.demo.gpt
    _mode_: call
    blocks: 2
    width: 32

run:
  - _call_: train
    engine:
      _target_: ShardwiseEngine
      name: sharded_ddp
      world_size: 2
    num_epochs: 2
    logdir: logs
    criterion:
      _target_: shardwise.demo.next_byte_loss
      _mode_: partial
    optimizer:
      _target_: torch.optim.AdamW
      params: {_var_: model.parameters}
      lr: 0.005
    loaders:
      train:
        _target_: torch.utils.data.DataLoader
        dataset: {_target_: shardwise.demo.TextBytes}
        sampler: [0, 100, 200, 300, 400, 500, 600, 700, 800, 900, 1000, 1100]
        batch_size: 2
    callbacks:
      - _target_: catalyst.callbacks.CriterionCallback
        input_key: logits
        target_key: targets
        metric_key: loss
      - _target_: shardwise.plugins.catalyst.ShardwiseOptimizerCallback
        max_norm: 1.0
