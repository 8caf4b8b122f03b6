# Every rank holds everything.
engine:
  name: ddp
  precision: fp16
  scaler:
    init_scale: 65536
    growth_interval: 2000
