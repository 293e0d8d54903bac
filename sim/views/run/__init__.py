"""The page of `run`, and the three narrower ones into which the explorer divides it."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from sim.formatting import format_count
from sim.studies.breakdown.latency import LatencyBreakdown
from sim.studies.breakdown.prompt import compute_prompt_usage
from sim.studies.run import ProviderResult, RunResult
from sim.views import fleet as fleet_view
from sim.views.basis import add_basis
from sim.views.page import Block, Page, Section
from sim.views.run import bill, latency, prompt
from sim.views.run.compaction import build_compaction_section

if TYPE_CHECKING:  # A hosted run should not wait for the fleet to load.
    from sim.simulation.serve import FleetResult

_HOSTED_LATENCY = "Hosted TTFT is linear in the cached and uncached tokens, and ignores load."


def build_run_page(result: RunResult) -> Page:
    provider, fleet = result.provider, result.fleet
    verdicts, facts, sections = [], [], []
    risks: list[str] = []
    if provider:
        verdicts.append(bill.format_verdict(provider))
        facts += bill.build_facts(provider)
        risks += bill.list_risks(provider)
        sections += [
            bill.build_section(provider),
            *_build_answer_cache_sections(result),
            *([build_compaction_section(result)] if result.compaction else ()),
            *bill.build_detail_sections(result),
        ]
        sections.append(_build_hosted_latency_section(provider))
    if fleet:
        verdicts.append(fleet_view.format_verdict(fleet))
        risks += fleet_view.list_risks(fleet)
        sections += [
            fleet_view.build_section(fleet),
            *_build_answer_cache_sections(result) * (not provider),
        ]
        sections.append(_build_fleet_latency_section(fleet))
    if provider and fleet:
        facts = [
            bill.build_cost_fact(provider),
            bill.build_hit_rate_fact(provider),
            *fleet_view.list_facts(fleet)[:3],
        ]
    elif fleet:
        facts += fleet_view.list_facts(fleet)
    elif provider and not provider.ttft_range_s:
        facts += latency.build_facts(_build_latency_breakdown(provider))[:2]
    sections.append(
        Section("The prompt", details=lambda: [prompt.RULE, *_build_prompt_blocks(result)])
    )
    question = "What does this traffic cost, and how long do users wait?"
    return _add_run_basis(
        Page(question, " ".join(verdicts), facts, risks, sections=sections), result
    )


def build_bill_page(result: RunResult) -> Page:
    provider, fleet = result.provider, result.fleet
    if not provider:
        assert fleet
        text = "GPUs cost the same, busy or idle. Name a hosted model to see a bill by the token."
        sections = [Section("The bill", [text]), *_build_answer_cache_sections(result)]
        own = Page(bill.QUESTION, fleet_view.format_verdict(fleet), fleet_view.list_facts(fleet))
        return _add_run_basis(
            replace(own, risks=fleet_view.list_risks(fleet), sections=sections), result
        )
    own = Page(
        bill.QUESTION,
        bill.format_verdict(provider),
        [*bill.build_facts(provider), *(fleet_view.list_facts(fleet)[:1] if fleet else ())],
        list(bill.list_risks(provider)),
        sections=[
            bill.build_section(provider),
            *_build_answer_cache_sections(result),
            *([build_compaction_section(result)] if result.compaction else ()),
            *bill.build_detail_sections(result),
        ],
    )
    return _add_run_basis(own, result)


def build_prompt_page(result: RunResult) -> Page:
    breakdown = _build_latency_breakdown(_get_primary_result(result))
    uses = compute_prompt_usage(breakdown.workload, breakdown.outcome, result.case.scenario)
    if result.provider:
        facts = [bill.build_cost_fact(result.provider), bill.build_hit_rate_fact(result.provider)]
    else:
        assert result.fleet
        facts = fleet_view.list_facts(result.fleet)[1:3]
    own = Page(
        prompt.QUESTION,
        prompt.format_verdict(uses),
        [*facts, *prompt.build_facts(uses[0])],
        sections=[Section("Part by part", [prompt.RULE], lambda: prompt.build_blocks(uses))],
    )
    return _add_run_basis(own, result)


def build_latency_page(result: RunResult) -> Page:
    """A fleet comes first, since its latency is simulated and a provider's only stated."""
    provider, fleet = result.provider, result.fleet
    sections = [_build_hosted_latency_section(provider)] if provider else []
    if not fleet:
        assert provider
        breakdown = _build_latency_breakdown(provider)
        verdict, facts = (
            latency.format_verdict(breakdown, f"On {provider.model}"),
            latency.build_facts(breakdown),
        )
        if provider.ttft_range_s:
            verdict, facts = (
                latency.describe_assumed_ttft(provider),
                latency.build_range_facts(provider),
            )
            summary = [block for block in sections[0].summary if block != verdict]
            sections = [replace(sections[0], summary=summary)]
        own = Page(latency.QUESTION, verdict, facts, [_HOSTED_LATENCY], sections=sections)
        return _add_run_basis(own, result)
    breakdown, hosted_tables = (
        _build_latency_breakdown(fleet),
        [replace(part, details=tuple) for part in sections],
    )
    own = Page(
        latency.QUESTION,
        latency.format_verdict(breakdown, f"On {format_count(fleet.gpus, 'GPU')}"),
        [*latency.build_facts(breakdown), *fleet_view.list_facts(fleet)[1:2]],
        fleet_view.list_risks(fleet),
        sections=[
            _build_fleet_latency_section(fleet),
            fleet_view.build_section(fleet),
            *hosted_tables,
        ],
    )
    if fleet.overloaded:
        own = replace(
            own, verdict=fleet_view.format_verdict(fleet), facts=fleet_view.list_facts(fleet)
        )
    targets = latency.build_target_facts(breakdown, result.case.scenario.plan)
    own = replace(own, facts=[*targets, *own.facts])
    return _add_run_basis(own, result)


def _add_run_basis(own: Page, result: RunResult) -> Page:
    provider, fleet = result.provider, result.fleet
    limits = [*bill.NOT_MODELLED * bool(provider), *fleet_view.NOT_MODELLED * bool(fleet)]
    own = replace(own, inputs=fleet_view.list_inputs(fleet) if fleet else (), not_modelled=limits)
    return add_basis(own, result, provider.price_date if provider else None, result.logged)


def _get_primary_result(result: RunResult) -> ProviderResult | FleetResult:
    target = result.provider or result.fleet
    assert target
    return target


def _build_latency_breakdown(target: ProviderResult | FleetResult) -> LatencyBreakdown:
    replay = target.replay if isinstance(target, ProviderResult) else target
    return LatencyBreakdown(replay.workload, replay.outcome)


def _build_answer_cache_sections(result: RunResult) -> list[Section]:
    is_monthly = result.case.workload.can_project_month
    return (
        [bill.build_answer_cache_section(result.answer_cache, is_monthly)]
        if result.answer_cache
        else []
    )


def _build_prompt_blocks(result: RunResult) -> Sequence[Block]:
    breakdown = _build_latency_breakdown(_get_primary_result(result))
    return prompt.build_blocks(
        compute_prompt_usage(breakdown.workload, breakdown.outcome, result.case.scenario)
    )


def _build_hosted_latency_section(provider: ProviderResult) -> Section:
    breakdown = _build_latency_breakdown(provider)
    table = latency.build_request_table(breakdown) or latency.build_summary_table(breakdown)
    title = "TTFT on the hosted API"
    return Section(
        title,
        [*latency.describe_ttft_basis(provider), table],
        lambda: [*latency.build_blocks(breakdown), *latency.build_stage_tables(breakdown)],
        is_verbose=not provider.ttft_fits,
    )


def _build_fleet_latency_section(fleet: FleetResult) -> Section:
    breakdown = _build_latency_breakdown(fleet)

    def build_details() -> list[Block]:
        if fleet.overloaded:
            return [
                "These TTFTs only show how long the overload lasted.",
                latency.build_load_chart(breakdown),
            ]
        return [
            latency.build_summary_table(breakdown),
            *latency.build_blocks(breakdown),
            latency.build_load_chart(breakdown),
        ]

    if listed := latency.build_request_table(breakdown):
        return Section("TTFT on the fleet", [listed])
    return Section("TTFT on the fleet", details=build_details)
