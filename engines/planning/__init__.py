"""Predicts each engine's memory and traffic without allocating the model.

One step of the plain model runs on fake tensors and leaves a timeline of allocations. Each engine's estimate
replays that timeline over the layouts that the engine itself trains with.
"""

from shardwise.engines.planning.estimates import Estimate, Plan
from shardwise.engines.planning.planner import plan

__all__ = ["Estimate", "Plan", "plan"]
