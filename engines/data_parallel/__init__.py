"""`ddp`, `oss`, `sharded_ddp` and `fsdp`: one reducer and one gatherer, which read each parameter's layout."""
