"""A setting of generated traffic either changes the requests, or the result says that it cannot."""

import pytest

from tests.notes import find_notes
from tests.workload.test_generate import build_workload

HOURLY = {"arrivals": {"every": "1h"}, "sessions": 3}  # At 0, 1 and 2 hours.


@pytest.mark.parametrize(
    ("traffic", "key"),
    [
        ({"pause": "1m"}, "pause"),
        ({"pause": "1m", "turns": 1, "calls_per_turn": 3}, "pause"),
        ({"tool_pause": "1m", "calls_per_turn": 1}, "tool_pause"),
        ({"tool_result_tokens": 50, "calls_per_turn": 1}, "tool_result_tokens"),
        ({"send_ahead": True, "fan_out": 1}, "send_ahead"),
        ({"compaction": {"at": 5, "to": 1}}, "compaction"),
        ({"blocks_per_call": 30}, "blocks_per_call"),
    ],
)
def test_a_key_that_needs_further_requests_is_named(traffic, key):
    workload = build_workload(HOURLY | traffic)
    (note,) = find_notes(workload.source.notes, "workload.needs_count")
    assert note["key"] == f"traffic.t.{key}"


@pytest.mark.parametrize(
    ("part", "scenario", "kind"),
    [
        ({"deploys": ["1h", "3h"]}, {}, "unused_deploy"),
        ({"deploys": [0]}, {}, "unused_deploy"),
        ({"changes": "1d"}, {}, "unused_period"),
        ({"per": "tenant"}, {}, "single_tenant"),
        ({}, {"tenants": {"salt": True}}, "single_tenant"),
        ({}, {"duration": "1h"}, "unused_duration"),
    ],
)
def test_a_part_or_scenario_key_without_effect_is_named(part, scenario, kind):
    notes = build_workload(HOURLY, {"system": {"tokens": 100} | part}, **scenario).source.notes
    assert len(find_notes(notes, f"workload.{kind}")) == len(notes) == 1


@pytest.mark.parametrize(
    ("traffic", "part"),
    [
        ({"arrivals": {"clients": 2}, "pause": "1m"}, {}),
        ({"turns": {"geometric": 2}, "pause": "1m", "blocks_per_call": 4}, {}),
        ({}, {"deploys": ["2h"], "changes": "2h"}),
    ],
)
def test_effective_settings_have_no_note(traffic, part):
    assert build_workload(HOURLY | traffic, {"system": {"tokens": 100} | part}).source.notes == ()
