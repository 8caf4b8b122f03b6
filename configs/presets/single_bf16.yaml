# One process, nothing sharded.
engine:
  name: single
  precision: bf16
