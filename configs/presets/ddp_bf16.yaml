# Every rank holds everything.
engine:
  name: ddp
  precision: bf16
