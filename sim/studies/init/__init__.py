"""A commented scenario to start from: a bundled example, or one fitted to logs."""

from sim.studies.init.study import InitResult, init

__all__ = ["InitResult", "init"]
