"""The price lists of genai-prices, loaded one provider at a time.

Its data module builds every provider's list, which takes as long as the rest of a short run.
"""

import pickle
import sys
from functools import cache
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from sim.disk_cache import read_or_create

if TYPE_CHECKING:
    from genai_prices.types import Provider


def list_price_list_ids() -> list[str]:
    return list(_load_pickles())


@cache
def load_price_list(provider_id: str) -> Provider | None:
    if provider_id not in _load_pickles():
        return None
    _defer_package_import()
    return cast("Provider", pickle.loads(_load_pickles()[provider_id]))


@cache
def _load_pickles() -> dict[str, bytes]:
    def pickle_price_lists() -> dict[str, bytes]:
        from genai_prices.data import providers

        return {provider.id: pickle.dumps(provider) for provider in providers}

    status = Path(cast(Any, find_spec("genai_prices")).origin).with_name("data.py").stat()
    return read_or_create("prices", (), (status.st_size, status.st_mtime_ns), pickle_price_lists)


def _defer_package_import() -> None:
    """Let `genai_prices.types` be imported alone. The package's `__init__`, which imports an HTTP
    client for its price updater, runs when any other code first uses one of its names."""
    spec: Any = find_spec("genai_prices")
    package = module_from_spec(spec)

    def get_attribute(name: str) -> Any:
        del package.__getattr__
        spec.loader.exec_module(package)
        return getattr(package, name)

    vars(package)["__getattr__"] = get_attribute
    sys.modules.setdefault(spec.name, package)
