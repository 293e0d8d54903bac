"""Controls of the pages on the user's own GPUs."""

from collections.abc import Callable
from functools import partial
from typing import Any, get_args

import streamlit as st

from sim.catalog.hardware import DEFAULT_GPU, DEFAULT_MODEL, list_gpu_names, list_model_names
from sim.explorer.controls.widgets import create_row, make_setter, render_select
from sim.explorer.layers import FLEET_PROPOSAL
from sim.explorer.scenario_edits import Changes
from sim.explorer.session import SessionState, bind_widget
from sim.fleet.routers import ROUTERS
from sim.formatting import format_duration, format_tokens
from sim.scenario.eviction import POLICIES
from sim.scenario.fleet import Fleet
from sim.scenario.hardware import Engine, Precision
from sim.scenario.units import serialize_duration

_TTFT_TARGETS_S = (0.2, 0.5, 1, 2, 5, 10, 30, 60)
_TPOT_TARGETS_S = (0.01, 0.02, 0.03, 0.05, 0.1, 0.2)
_PARALLEL_SIZES = (1, 2, 4, 8, 16)
_TIER_SIZES = ("128GiB", "512GiB", "2TiB", "8TiB")
_SCALING_TARGETS = (2, 4, 8, 16, 32, 64)
_POOL_TOKENS = (100_000, 250_000, 500_000, 1_000_000, 2_000_000, 5_000_000)


def render_fleet_switch(session: SessionState) -> None:
    is_on_trial = FLEET_PROPOSAL in session.layers.proposals
    st.toggle(
        "On my own GPUs",
        disabled=is_on_trial,
        help="Keep or discard the planned fleet first." if is_on_trial else None,
        **bind_widget("own-gpus", session.layers.uses_fleet, "page", session.switch_fleet),
    )


def render_fleet_controls(session: SessionState) -> None:
    render_fleet_switch(session)
    fleet = session.case.scenario.fleet
    if not (session.layers.uses_fleet and fleet):
        return

    def render_key(label: str, key: str, options: Any, *format_value: Any, **widget: Any) -> None:
        change = make_setter(session, f"fleet.{key}")
        render_select(label, options, getattr(fleet, key), change, *format_value, **widget)

    is_fixed = _has_fixed_gpu(fleet)
    with create_row():
        _render_model_select(fleet, make_setter(session, "fleet.model"))
        unnamed = "Your own" if is_fixed else DEFAULT_GPU
        render_key("GPU", "gpu", list_gpu_names(), placeholder=unnamed, disabled=is_fixed)
        set_replicas = make_setter(session, "fleet.replicas")
        bound = bind_widget("replicas", fleet.replicas, "page", set_replicas)
        st.number_input("Replicas", 1, width=130, **bound)
        render_key("Router", "router", ROUTERS)
    with st.expander("Engine, parallelism, precision and KV cache"), create_row("engine"):
        render_key("Engine", "engine", get_args(Engine))
        render_key("Tensor parallel", "tensor_parallel", _PARALLEL_SIZES)
        render_key("Data parallel", "data_parallel", _PARALLEL_SIZES)
        render_key("Expert parallel", "expert_parallel", _PARALLEL_SIZES)
        render_key("Weights", "precision", get_args(Precision), placeholder="As published")
        render_key("KV cache", "kv_precision", ("bf16", "fp8"), placeholder="The default")
        render_key("Eviction", "eviction", POLICIES)
        render_key(
            "Pool (tokens)", "pool_tokens", _POOL_TOKENS, format_tokens, placeholder="What fits"
        )
    with st.expander("Disaggregation, tiers and autoscaling"):
        _render_topology_controls(session, fleet)


def _render_topology_controls(session: SessionState, fleet: Fleet) -> None:
    def render_switch(label: str, is_on: bool, tables: Changes) -> None:
        def set_tables(chosen: bool) -> None:
            session.apply_changes(tables if chosen else dict.fromkeys(tables))

        st.toggle(label, **bind_widget(label, is_on, "page", set_tables))

    def render_count(label: str, key: str, count: int) -> None:
        bound = bind_widget(key, count, "page", make_setter(session, key))
        st.number_input(label, min_value=1, width=130, **bound)

    with create_row("disaggregation"):
        pools: Changes = {"fleet.prefill": {}, "fleet.decode": {}}
        render_switch("Separate prefill and decode", fleet.is_disaggregated, pools)
        for role in ("prefill", "decode") * fleet.is_disaggregated:
            count = getattr(fleet, role).replicas or fleet.replicas
            render_count(f"{role.title()} replicas", f"fleet.{role}.replicas", count)
    with create_row("tier"):
        render_switch("KV cache tier", bool(fleet.tier), {"fleet.tier": {"size": _TIER_SIZES[1]}})
        if fleet.tier:
            render_select(
                "Its size",
                _TIER_SIZES,
                session.case.settings["fleet"]["tier"].get("size"),
                make_setter(session, "fleet.tier.size"),
                placeholder="In tokens",
                disabled=fleet.tier.tokens is not None,
            )
            render_switch("Shared by all replicas", fleet.tier.shared, {"fleet.tier.shared": True})
    with create_row("autoscale"):
        table = {"fleet.autoscale": {"max_replicas": max(fleet.replicas, 2)}}
        render_switch("Autoscale", bool(fleet.autoscale), table)
        if (scaling := fleet.autoscale) and not scaling.schedule:
            render_count("At least", "fleet.autoscale.min_replicas", scaling.min_replicas)
            render_count("At most", "fleet.autoscale.max_replicas", fleet.max_replicas)
            set_target = make_setter(session, "fleet.autoscale.target")
            render_select(
                f"Target {scaling.metric}", _SCALING_TARGETS, scaling.metric_target, set_target
            )


def _has_fixed_gpu(fleet: Fleet) -> bool:
    """Measured speeds belong to the hardware that they were measured on."""
    return fleet.gives_speed or fleet.gpu_spec is not None


def _render_model_select(fleet: Fleet, change: Callable[[Any], object]) -> None:
    render_select(
        "Open model",
        list_model_names(),
        fleet.model,
        change,
        placeholder="Your own" if fleet.architecture or fleet.by_numbers else DEFAULT_MODEL,
        disabled=fleet.gives_speed or fleet.architecture is not None,
    )


def render_plan_controls(session: SessionState) -> None:
    scenario = session.current.derive(session.layers.remove_proposal(FLEET_PROPOSAL)).case.scenario
    plan, fleet = scenario.plan, scenario.fleet or Fleet()
    targets_s = dict(zip(("plan.ttft", "plan.tpot"), plan.targets_s, strict=True))

    def set_key(key: str, value: Any) -> None:
        session.apply_plan_changes({key: value})

    def set_target(key: str, target_s: float | None) -> None:
        """Write both down, since naming one target takes away the other's default."""
        chosen_s = targets_s | {key: target_s}
        session.apply_plan_changes({k: s and serialize_duration(s) for k, s in chosen_s.items()})

    with create_row():
        _render_model_select(fleet, partial(set_key, "fleet.model"))
        render_select(
            "GPUs to choose from",
            [(name,) for name in list_gpu_names()],
            tuple(plan.gpus or ()) or None,
            lambda names: set_key("plan.gpus", names and list(names)),
            ", ".join,
            placeholder="Your own" if _has_fixed_gpu(fleet) else fleet.gpu or "The usual ones",
            disabled=_has_fixed_gpu(fleet),
        )
        for key, label, usual_s in (
            ("plan.ttft", "TTFT within", _TTFT_TARGETS_S),
            ("plan.tpot", "TPOT within", _TPOT_TARGETS_S),
        ):
            change = partial(set_target, key)
            render_select(
                label, usual_s, targets_s[key], change, format_duration, placeholder="No target"
            )
        set_percentile = partial(set_key, "plan.percentile")
        render_select(
            "For", (50, 90, 95, 99), plan.percentile, set_percentile, "{:g}% of requests".format
        )
    with create_row("choices"):
        st.multiselect(
            "Engines to choose from",
            get_args(Engine),
            placeholder=fleet.engine,
            width=360,
            **bind_widget(
                "engines",
                list(plan.engines or ()),
                "page",
                lambda names: set_key("plan.engines", names or None),
            ),
        )
        set_spares = partial(set_key, "plan.spare_replicas")
        render_select("Spare replicas", (0, 1, 2), plan.spare_replicas, set_spares)
        for key, label, default in (
            ("disaggregation", "Try separate prefill and decode", fleet.is_disaggregated),
            ("autoscale", "Try autoscaling", bool(fleet.autoscale)),
        ):
            is_on = default if getattr(plan, key) is None else getattr(plan, key)
            st.toggle(label, **bind_widget(key, is_on, "page", partial(set_key, f"plan.{key}")))
