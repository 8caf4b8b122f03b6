# Chooses the engine with the least traffic that fits.
engine:
  name: auto
  precision: bf16
