"""Predicts each engine's memory and traffic without allocating the model.

One step of the plain model runs on fake tensors and leaves a timeline of allocations. Each engine's estimate
replays that timeline over the layout that the engine's own code chooses.
"""

from shardwise.engines.planning.estimate import Estimate
from shardwise.engines.planning.planner import plan
from shardwise.engines.planning.report import Plan

__all__ = ["Estimate", "Plan", "plan"]
