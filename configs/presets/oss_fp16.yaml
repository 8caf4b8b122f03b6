# Shards the optimizer state.
engine:
  name: oss
  precision: fp16
  scaler:
    init_scale: 65536
    growth_interval: 2000
