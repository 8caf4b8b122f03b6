# Shards the optimizer state.
engine:
  name: oss
  precision: fp32
