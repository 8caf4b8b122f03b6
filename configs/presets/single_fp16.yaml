# One process, nothing sharded.
engine:
  name: single
  precision: fp16
  scaler:
    init_scale: 65536
    growth_interval: 2000
