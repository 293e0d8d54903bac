"""A checkpoint's weight formats, from its quantization scheme."""

import json
import re
from typing import Any

from sim.readers.model_config.fields import ModelConfig

_EXCLUSION_KEYS = "ignore", "exclude_modules", "modules_to_not_convert", "ignored_layers"
_WEIGHT_FORMAT_KEYS = (
    "quant_algo",
    "moe_quant_algo",
    "bits",
    "w_bit",
    "load_in_4bit",
    "load_in_8bit",
)
# A whole attention module, or its largest matrix. Norms and indexers are excluded by most schemes.
_ATTENTION_MODULE = re.compile(r"attn[.*$]*$|attn.*\b(o|out)_proj")
_SHARED_EXPERT_MODULE = re.compile(r"shared_experts?[.*$]*$|shared_experts?.*\bdown_proj")
# The checkpoint's directory, also as the Hugging Face cache names it.
_FORMAT_IN_PATH = re.compile(r"-(nvfp4|fp8)(/snapshots/\w+)?$")


def parse_quantization(
    config: ModelConfig, scheme: Any, attention_weights: int, shared_weights: int
) -> dict[str, Any]:
    """Return the precision keys of `fleet.architecture`. 8-bit integers count as FP8."""
    if not scheme:
        return _infer_from_directory(config, attention_weights if shared_weights else 0)
    table = config.build_table("quantization_config", scheme)
    weight_keys = _parse_weight_formats(config, table, attention_weights, shared_weights)
    return weight_keys | ({"kv_precision": "fp8"} if _has_kv_scheme(table) else {})


def _parse_weight_formats(
    config: ModelConfig, table: ModelConfig, attention_weights: int, shared_weights: int
) -> dict[str, Any]:
    formats = _describe_weight_formats(table) + str(config.get("expert_dtype", ""))
    has_8_bits = bool(re.search(r'fp8|int8|w8a|bits?":8|8bit":true', formats))
    if re.search(r'fp4|"num_bits":4,"type":"float"', formats):
        precision = "fp4"
    elif re.search(r'int4|w4a|bits?":4|4bit":true', formats):
        precision = "int4"
    elif has_8_bits:
        precision, has_8_bits = "fp8", False
    else:
        raise config.make_error("quantization_config is of neither 4 nor 8 bits")
    if has_8_bits:
        wide_weights = attention_weights + shared_weights
        return {"precision": precision, "wide_precision": "fp8", "wide_parameters": wide_weights}

    is_attention_excluded = _is_excluded(config, table, _ATTENTION_MODULE)
    is_shared_excluded = _is_excluded(config, table, _SHARED_EXPERT_MODULE)
    has_16_bit_body = is_attention_excluded and is_shared_excluded
    if table.get("quant_method") == "mxfp4" or (has_16_bit_body and not _has_kv_scheme(table)):
        return {"precision": precision, "quantizes_experts_only": True}
    wide_weights = attention_weights * is_attention_excluded + shared_weights * is_shared_excluded
    return {"precision": precision, "wide_parameters": wide_weights}


def _infer_from_directory(config: ModelConfig, moe_attention_weights: int) -> dict[str, Any]:
    """Use the checkpoint's name if config.json was downloaded without hf_quant_config.json."""
    directory = config.file.path.absolute().parent.as_posix().lower()
    if not (match := _FORMAT_IN_PATH.search(directory)):
        return {}
    # Such a checkpoint is Model Optimizer's, which also quantizes the KV cache by default.
    if match[1] == "fp8":
        return {"precision": "fp8", "kv_precision": "fp8"}
    return {"precision": "fp4", "kv_precision": "fp8", "wide_parameters": moe_attention_weights}


def _describe_weight_formats(scheme: ModelConfig) -> str:
    """Return the weights' formats as JSON, without those of activations and the KV cache."""
    formats: list[Any] = [{key: scheme.get(key) for key in _WEIGHT_FORMAT_KEYS}]
    formats.append(scheme.get("quant_method"))
    if groups := scheme.get_table("config_groups"):
        for name, group in groups.values.items():
            if weights := groups.build_table(name, group).get_table("weights"):
                formats.append({key: weights.get(key) for key in ("num_bits", "type")})
    if layers := scheme.get_table("quantized_layers"):
        tables = (layers.build_table(name, layer) for name, layer in layers.values.items())
        formats += {str(table.get("quant_algo")) for table in tables}
    return json.dumps(formats, separators=(",", ":")).lower()


def _is_excluded(config: ModelConfig, scheme: ModelConfig, module: re.Pattern[str]) -> bool:
    """Return whether the scheme leaves `module` unquantized in most layers."""
    names = [
        str(name)[:200]
        for key in _EXCLUSION_KEYS
        if isinstance(listed := scheme.get(key), list)
        for name in listed
    ]
    names = [n for n in names if module.search(n) and not re.search("vis|mtp|audio", n)]
    layer_indices = {match[1] if (match := re.search(r"\.(\d+)\.", n)) else None for n in names}
    return (
        None in layer_indices or 2 * len(layer_indices) > config.get_size("num_hidden_layers") > 0
    )


def _has_kv_scheme(scheme: ModelConfig) -> bool:
    declared = scheme.get("kv_cache_scheme") or scheme.get("kv_cache_quant_algo")
    return bool(declared) and str(declared).lower() != "none"
