# Shards the optimizer state and the gradients.
engine:
  name: sharded_ddp
  precision: fp32
