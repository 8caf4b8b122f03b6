# Shards the optimizer state, the gradients and the parameters.
engine:
  name: fsdp
  precision: fp16
  scaler:
    init_scale: 65536
    growth_interval: 2000
