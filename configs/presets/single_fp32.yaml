# One process, nothing sharded.
engine:
  name: single
  precision: fp32
