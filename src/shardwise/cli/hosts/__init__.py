"""One training loop per host. Each module has `train(run, engine)`, and is imported only when chosen."""
