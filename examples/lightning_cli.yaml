seed_everything: 0
trainer:
  devices: 2
  max_epochs: 5
  strategy:
    class_path: shardwise.plugins.lightning.ShardwiseStrategy
    init_args:
      name: fsdp
    dict_kwargs:  # the engine's options
      sharding: grad_op
