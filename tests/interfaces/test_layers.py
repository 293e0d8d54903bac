"""Inputs, overrides and proposals stay apart."""

import pytest

from sim.explorer import links
from sim.explorer.layers import Layers
from sim.scenario.settings import apply_overrides

INPUTS = {"seed": 1, "provider": {"model": "m", "early_loss": 0.1}}
PINGS = {"every": "50m", "at_most": 1}


def apply_changes(layers, changes):
    return layers.replace_settings(apply_overrides(layers.settings, changes))


def build_trial():
    layers = apply_changes(Layers(INPUTS), {"scale": 2, "provider.early_loss": None})
    return layers.add_proposal("advise", [{"provider.ttl": "1h", "keep_alive": None}])


def test_a_change_goes_to_the_layer_that_owns_its_key():
    layers = apply_changes(build_trial(), {"keep_alive": PINGS, "seed": 2})
    assert layers.proposals == {"advise": {"provider.ttl": "1h", "keep_alive": PINGS}}
    assert layers.overrides == {"scale": 2, "provider.early_loss": None, "seed": 2}


def test_an_override_that_returns_to_the_input_is_none():
    assert apply_changes(apply_changes(Layers(INPUTS), {"seed": 5}), {"seed": 1}).overrides == {}


def test_each_layer_is_removed_alone():
    layers = build_trial()
    assert layers.remove_proposal("advise").settings == {
        "seed": 1,
        "scale": 2,
        "provider": {"model": "m"},
    }
    assert layers.remove_override("provider.early_loss").settings["provider"] == {
        "model": "m",
        "early_loss": 0.1,
        "ttl": "1h",
    }


def test_keeping_a_proposal_changes_no_setting():
    kept = build_trial().keep_proposal("advise")
    assert (kept.settings, kept.proposals) == (build_trial().settings, {})
    assert kept.overrides["provider.ttl"] == "1h"


def test_a_second_fleet_keeps_nothing_of_the_first():
    first = Layers(INPUTS).add_proposal("plan", [{"fleet.tensor_parallel": 4, "fleet.gpu": "a"}])
    assert first.add_proposal("plan", [{"fleet.gpu": "b"}]).settings["fleet"] == {"gpu": "b"}


def test_a_link_keeps_the_layers_apart():
    layers = build_trial()
    assert links.decode_query(links.encode_query(layers)) == layers


def test_a_link_of_settings_alone_opens_as_the_inputs():
    assert links.decode_query({"scenario": links.encode_link(INPUTS)}) == Layers(INPUTS)


def test_key_that_two_proposals_own_goes_to_the_later():
    layers = Layers(INPUTS).add_proposal("diagnose", [{"provider.ttl": "5m"}])
    layers = layers.add_proposal("advise", [{"provider.ttl": "1h"}])
    assert apply_changes(layers, {"provider.ttl": "off"}).proposals == {
        "diagnose": {"provider.ttl": "5m"},
        "advise": {"provider.ttl": "off"},
    }


@pytest.mark.parametrize("is_fleet_off", [False, True])
def test_discarding_a_fleet_restores_the_switch(is_fleet_off):
    layers = Layers(INPUTS | {"fleet": {"gpu": "a"}}, is_fleet_off=is_fleet_off)
    trial = layers.add_proposal("plan", [{"fleet.replicas": 2}])
    assert trial.uses_fleet
    assert trial.keep_proposal("plan").uses_fleet
    assert links.decode_query(links.encode_query(trial)).remove_proposal("plan") == layers
