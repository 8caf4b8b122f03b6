# Chooses the engine with the least traffic that fits.
engine:
  name: auto
  precision: fp16
  scaler:
    init_scale: 65536
    growth_interval: 2000
