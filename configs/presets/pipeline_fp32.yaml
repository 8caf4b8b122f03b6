# Gives each rank some of the layers.
engine:
  name: pipeline
  precision: fp32
