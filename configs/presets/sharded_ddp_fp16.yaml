# Shards the optimizer state and the gradients.
engine:
  name: sharded_ddp
  precision: fp16
  scaler:
    init_scale: 65536
    growth_interval: 2000
