"""`sim` defers the import of `genai_prices`, which a user's code must not notice."""

import subprocess
import sys

import pytest

from sim.catalog.price_lists import load_price_list

SCRIPT = """
import sys
from sim.catalog.price_lists import load_price_list
provider = load_price_list("anthropic")
assert "genai_prices.update_prices" not in sys.modules
{first_import}
from genai_prices import Usage, calc_price
price = calc_price(Usage(input_tokens=1000, output_tokens=1000), "claude-haiku-4-5")
assert type(price.provider) is type(provider)
print(float(price.total_price))
"""


@pytest.mark.parametrize(
    "first_import", ["import genai_prices", "from genai_prices.update_prices import UpdatePrices"]
)
def test_genai_prices_works_after_a_price_list_is_loaded(first_import):
    load_price_list("anthropic")  # Fills the disk cache, without which nothing is deferred.
    script = SCRIPT.format(first_import=first_import)
    total_usd = float(subprocess.check_output([sys.executable, "-c", script]))
    assert total_usd == pytest.approx(1000 * (1 + 5) / 1e6)  # $1 and $5 per million tokens.
