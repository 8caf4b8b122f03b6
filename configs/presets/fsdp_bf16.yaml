# Shards the optimizer state, the gradients and the parameters.
engine:
  name: fsdp
  precision: bf16
