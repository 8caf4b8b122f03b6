# Shards the optimizer state.
engine:
  name: oss
  precision: bf16
