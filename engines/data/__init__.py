"""Shares a loader's batches between ranks, and weighs them so that uneven shares give exact gradients."""
