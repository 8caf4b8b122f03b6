# Gives each rank some of the layers.
engine:
  name: pipeline
  precision: fp16
  scaler:
    init_scale: 65536
    growth_interval: 2000
