"""For the planner, until it reads layouts."""

from shardwise.engines.data_parallel.wrapping import UnitPlan, choose_units, plan_units

__all__ = ["UnitPlan", "choose_units", "plan_units"]
