# Every rank holds everything.
engine:
  name: ddp
  precision: fp32
