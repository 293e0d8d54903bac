import pytest

import sim


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('```toml\nname = "a"\n```', "Markdown fence"),
        ('name =\N{NO-BREAK SPACE}"a"', "no-break spaces"),
        ("name = \N{LEFT DOUBLE QUOTATION MARK}a\N{RIGHT DOUBLE QUOTATION MARK}", "curly quotes"),
        ("duration = 7d", "go in quotes"),
    ],
)
def test_a_pasted_scenario_is_refused_with_its_cause(tmp_path, text, cause):
    path = tmp_path / "pasted.toml"
    path.write_text(text, encoding="utf-8")
    with pytest.raises(sim.InputError, match=f"line 1.*{cause}"):
        sim.load(path)
