"""A model's config.json, as Hugging Face publishes it, converted to a `fleet.architecture`.

Weights are counted as in each architecture's model code in Hugging Face Transformers, without
norms, biases, vision towers and drafters.
"""

import json
from collections import Counter
from pathlib import Path
from typing import Any

from sim.readers.input_file import InputFile
from sim.readers.model_config.attention import parse_attention
from sim.readers.model_config.feed_forward import parse_feed_forward
from sim.readers.model_config.fields import ModelConfig
from sim.readers.model_config.layers import LayerType, list_layer_types
from sim.readers.model_config.quantization import parse_quantization
from sim.readers.model_config.recurrent import parse_recurrent
from sim.scenario.settings import validate_settings

_MAX_CONFIG_BYTES = 16 * 2**20  # A quantization scheme may list every expert's matrices.
_LOG_SUFFIXES = {".jsonl", ".csv", ".tsv", ".parquet", ".xlsx"}
_SIGNATURE_KEYS = {"architectures", "model_type", "num_hidden_layers"}


def read_model_settings(path: Path) -> dict[str, Any] | None:
    """Return the dotted settings for a model's config.json or checkpoint directory, else None."""
    values = _read_json_object(file := InputFile(path / "config.json" if path.is_dir() else path))
    if not values.keys() & _SIGNATURE_KEYS or (path.is_dir() and _is_log_directory(path)):
        return None
    text = values.get("text_config") or values.get("llm_config")
    config = ModelConfig(file, values | text if isinstance(text, dict) else values)
    architecture = _build_architecture(config)
    validate_settings({"fleet": {"architecture": architecture}}, str(path))
    return {"fleet.model": None, "fleet.architecture": architecture}


def _is_log_directory(directory: Path) -> bool:
    """Whether a directory has logs but no weights, so that it stands for the traffic."""
    if any(directory.glob("*.safetensors")):
        return False
    return any(_LOG_SUFFIXES.intersection(path.suffixes) for path in directory.rglob("*"))


def _read_json_object(file: InputFile) -> dict[str, Any]:
    if not file.path.is_file():
        return {}
    try:
        # Not msgspec: some configs hold Infinity.
        values = json.loads(file.read_head(_MAX_CONFIG_BYTES))
    except ValueError, RecursionError:
        return {}
    return values if isinstance(values, dict) else {}


def _build_architecture(config: ModelConfig) -> dict[str, Any]:
    layer_types = list_layer_types(config)
    layer_counts = Counter(layer_types)
    attention = parse_attention(config, layer_counts)
    recurrent = parse_recurrent(config, layer_counts[LayerType.RECURRENT])
    dense, shared, routed = parse_feed_forward(config, len(layer_types))
    components = attention, recurrent, dense, shared, routed
    embedding = config.require_size("vocab_size") * config.hidden_size
    is_tied = bool(config.get("tie_word_embeddings", config.model_type.startswith("gemma")))
    parameters = embedding * (1 if is_tied else 2) + sum(each.weights for each in components)
    # NVIDIA's Model Optimizer writes its scheme to a separate file.
    modelopt = _read_json_object(InputFile(config.file.path.with_name("hf_quant_config.json")))
    scheme = config.get("quantization_config") or modelopt.get("quantization")
    quantization = parse_quantization(
        config, scheme, attention.weights + recurrent.weights, shared.weights
    )
    config.check_unread_fields()
    architecture = {
        "name": f"{config.model_type[:40]} {parameters / 1e9:.1f}B",
        "parameters": parameters,
        "embedding_parameters": embedding,
        "tied_embeddings": is_tied,
        "layers": len(layer_types),
        "hidden_size": config.hidden_size,
        "feed_forward_layers": layer_counts[LayerType.FEED_FORWARD],
        **quantization,
    }
    for component in components:
        architecture |= component.settings
    return {key: value for key, value in architecture.items() if value}
