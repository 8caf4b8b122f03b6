"""What is done to a module: placement, blocks, recomputation, synchronised BatchNorm and checks."""
