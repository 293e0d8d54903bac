"""`plan`: the cheapest fleet that meets a latency target, and the traffic at which it fails."""

from sim.studies.plan.study import PlanResult, plan

__all__ = ["PlanResult", "plan"]
