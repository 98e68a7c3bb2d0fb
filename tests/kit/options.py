"""Valid job manifests, drawn so that every pair of options that can go together does so in one of them.

A draw names one value for each option. `sections` turns it into the manifest's sections.
"""

import random
from functools import cache, reduce
from itertools import combinations

from pydantic import ValidationError

from tests.kit.manifests import spec_of

_ZERO = {
    "zero_optimization": {"stage3_param_persistence_threshold": 40}
}  # Or a tiny model's weights would stay unsharded.
_VALIDATED = {"data": {"validationFraction": 0.2}}
_FP4 = {"type": "fp4", "doubleQuant": False, "computeDtype": "bfloat16", "storageDtype": "bfloat16"}


def _flag(sections):
    return {"off": {}, "on": sections}


def _zero(stage):
    return {"parallel": {"strategy": "deepspeed", "deepspeed": {"stage": stage, "config": _ZERO}}}


# The first value of each option is the one that goes with most others.
OPTIONS = {
    "family": {"mixtral": {}, "llama": {}, "gpt2": {}},
    "device": {"gpu": {}, "cpu": {}},
    "method": {"lora": {}, "full": {"method": "full"}},
    "quantization": {
        "none": {},
        "nf4": {"model": {"quantization": {}}},
        "fp4": {"model": {"quantization": _FP4}},
        "int8": {"model": {"quantization": {"bits": 8}}},
    },
    "dtype": {name: {"model": {"dtype": name}} for name in ("float32", "bfloat16", "float16")},
    "dora": _flag({"lora": {"dora": True}}),
    "rslora": _flag({"lora": {"rslora": True, "rankPattern": {"q_proj": 3}, "alphaPattern": {"c_attn": 7}}}),
    "dropout": _flag({"lora": {"dropout": 0.1}}),
    "experts": _flag({"lora": {"experts": True}}),
    "modulesToSave": {
        "none": {},
        "head": {"lora": {"modulesToSave": ["lm_head"]}},
        "inner": {"lora": {"modulesToSave": ["embed_tokens", "input_layernorm", "o_proj"]}},
    },
    "bias": _flag({"lora": {"bias": "all"}}),
    "graphPrefix": _flag({"graphPrefix": {"embeddings": "table.npy"}}),
    "strategy": {"ddp": {}, "fsdp": {"parallel": {"strategy": "fsdp"}}, **{f"zero{n}": _zero(n) for n in (1, 2, 3)}},
    "offloadOptimizer": _flag({"parallel": {"deepspeed": {"offloadOptimizer": True}}}),
    "offload": {
        "none": {},
        "params": {"parallel": {"deepspeed": {"offloadParams": True}}},
        "experts": {"parallel": {"expertsOnCpu": True}},
    },
    "processes": {"2": {"parallel": {"processesPerNode": 2}}, "1": {"parallel": {"processesPerNode": 1}}},
    "expertParallel": _flag({"parallel": {"expertParallel": 2}}),
    "contextParallel": _flag({"parallel": {"contextParallel": 2}}),
    "gradientCheckpointing": _flag({"training": {"gradientCheckpointing": True}}),
    "packing": {"on": {}, "off": {"data": {"packing": False}}},
    "kernels": {"auto": {}, "none": {"training": {"kernels": "none"}}},
    "export": {"every": {}, "final": {"checkpoint": {"export": "final"}}},
    "merged": _flag({"output": {"merged": True}}),
    "evaluation": {
        "none": {},
        "loss": _VALIDATED,
        "keepBest": _VALIDATED | {"evaluation": {"keepBest": True, "everySteps": 1}},
        "exactMatch": _VALIDATED | {"evaluation": {"exactMatch": True}},
    },
}
PLAIN = {option: next(iter(values)) for option, values in OPTIONS.items()}

_SETTINGS = [(option, value) for option, values in OPTIONS.items() for value in values]
_NEED_EXPERTS = {("experts", "on"), ("offload", "experts"), ("expertParallel", "on")}


def overlay(below, above):
    nested = {key: overlay(below[key], item) for key, item in above.items() if isinstance(below.get(key), dict)}
    return below | above | nested


def sections(draw):
    merged = reduce(overlay, (OPTIONS[option][value] for option, value in draw.items()))
    if (draw["family"], draw["modulesToSave"]) == ("gpt2", "inner"):
        return overlay(merged, {"lora": {"modulesToSave": ["wte", "ln_1", "attn.c_proj"]}})
    return merged


def name(draw):
    return ",".join(f"{option}={value}" for option, value in draw.items() if value != PLAIN[option])


def is_accepted(draw):
    """Validation reads no model, so it is `stage` that refuses the experts' options for a model without experts."""
    if draw["family"] != "mixtral" and not _NEED_EXPERTS.isdisjoint(draw.items()):
        return False
    try:
        spec_of(**sections(draw))
    except ValidationError:
        return False
    return True


def pairs(draw):
    return set(combinations(draw.items(), 2))


@cache
def possible_pairs():
    """Returns an accepted draw for each pair that has one. It may need a third setting: offloading needs ZeRO."""
    found = {}
    for pair in combinations(_SETTINGS, 2):
        if pair[0][0] != pair[1][0]:
            draws = (PLAIN | dict([third, *pair]) for third in _SETTINGS)
            found[pair] = next(filter(is_accepted, draws), None)
    return {pair: draw for pair, draw in found.items() if draw}


def _varied(draw, wanted, rng):
    """Sets each option in turn to the accepted value with which the draw has most of the wanted pairs."""
    for option in rng.sample(list(OPTIONS), len(OPTIONS)):
        values = rng.sample(list(OPTIONS[option]), len(OPTIONS[option]))
        choices = filter(is_accepted, (draw | {option: value} for value in values))
        draw = max(choices, key=lambda choice: len(pairs(choice) & wanted))
    return draw


def covering(seed):
    """Yields draws until they cover every possible pair, those with most new pairs first."""
    rng = random.Random(seed)
    wanted = set(possible_pairs())
    while wanted:
        starts = [possible_pairs()[pair] for pair in rng.choices(sorted(wanted), k=8)]
        draw = max((_varied(start, wanted, rng) for start in starts), key=lambda draw: len(pairs(draw) & wanted))
        wanted -= pairs(draw)
        yield draw
