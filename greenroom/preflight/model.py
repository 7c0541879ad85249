"""Inspecting a model: is it whole, and can this profile package it? A fault stops only the checks that it must."""

import hashlib
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import transformers

from greenroom.hub.pin import AnySource
from greenroom.hub.source import CONFIG
from greenroom.intake.names import embedding_in
from greenroom.intake.original import Original, find_original
from greenroom.intake.problems import Problems
from greenroom.intake.survey import read_weights, survey
from greenroom.intake.weights import Weights
from greenroom.jsonfiles import json_object
from greenroom.packaging.parcels import least_room, parcels_of
from greenroom.packaging.recipe import Recipe
from greenroom.preflight import architecture
from greenroom.preflight.tensors import check_tensors
from greenroom.preflight.tokenizer import Tokenizer, check_vocabulary, load_tokenizer
from greenroom.quantization.layout import Layout
from greenroom.quantization.profiles import Profile

_PARALLEL_READS = 8


@dataclass(frozen=True)
class Inspection:
    """Each part is None where a fault kept it from being known. With no problem, all are known."""

    problems: Problems
    config: dict[str, Any] | None
    skeleton: transformers.PreTrainedModel | None
    tokenizer: Tokenizer | None
    companions: dict[str, bytes]
    weights: Weights | None
    recipe: Recipe | None = None
    # The least that the files on their way through packaging take at once.
    packaging_bytes: int | None = None


def inspect_model(source: AnySource, profile: Profile) -> Inspection:
    problems = Problems()
    original = find_original(source, problems)
    small = _read_small_files(original, problems)
    weights = survey(original, problems)
    config = weights.config if weights else _config_alone(small, problems)
    skeleton = None if config is None else problems.attempt(architecture.build_skeleton, config)
    is_quantized = bool(config and config.get("quantization_config"))
    if is_quantized and weights and _is_plain(weights):
        problems.add(
            "config.json has a quantization_config, but no tensor is quantized, as after merging a QLoRA adapter. "
            "Delete that key."
        )
    elif is_quantized and profile != "none" and not original.base:
        problems.add("The model is already quantized. Submit the original, or use --profile none.")

    layout, before = None, len(problems)
    if weights and skeleton:
        left_out = check_tensors(skeleton, weights.shapes, is_quantized, problems)
        if left_out and len(problems) == before:
            original = original.model_copy(update={"left_out": tuple(left_out)})
            weights = read_weights(original)
        if profile != "none" and not is_quantized and len(problems) == before:
            layout = problems.attempt(Layout, weights.config, weights.headers, profile)

    companions = {name: small[name] for name in original.companions if name in small}
    tokenizer = load_tokenizer(companions, json.dumps(config).encode() if skeleton else None, problems)
    # An adapter may have added rows, which only its headers tell.
    if tokenizer is not None and skeleton and (weights or not original.base):
        check_vocabulary(tokenizer, _embedding_rows(skeleton, weights), problems)
    if problems or not weights:
        return Inspection(problems, config, skeleton, tokenizer, companions, weights)

    parcels = parcels_of(weights, layout)
    hashed = original.with_digests({name: hashlib.sha256(data).hexdigest() for name, data in small.items()})
    recipe = Recipe(**dict(hashed), profile=profile, estimated_bytes=sum(p.bytes_uploaded for p in parcels))
    return Inspection(
        problems,
        config,
        skeleton,
        tokenizer,
        companions,
        weights,
        recipe,
        weights.lasting_bytes + least_room(parcels),
    )


def _read_small_files(original: Original, problems: Problems) -> dict[str, bytes]:
    def read(name: str) -> bytes | None:
        return problems.attempt(original.source_of(name).read_whole, name)

    with ThreadPoolExecutor(_PARALLEL_READS) as pool:
        contents = zip(original.small, pool.map(read, original.small), strict=True)
        return {name: data for name, data in contents if data is not None}


def _config_alone(small: dict[str, bytes], problems: Problems) -> dict[str, Any] | None:
    return problems.attempt(json_object, small[CONFIG], CONFIG) if CONFIG in small else None


def _is_plain(weights: Weights) -> bool:
    specs = [spec for specs in weights.headers.values() for spec in specs]
    return all(spec.dtype in ("BF16", "F16", "F32") and "scale" not in spec.name for spec in specs)


def _embedding_rows(skeleton: transformers.PreTrainedModel, weights: Weights | None) -> int:
    shapes = weights.shapes if weights else {}
    stored = shapes.get(embedding_in(shapes) or "", ())
    return stored[0] if len(stored) == 2 else architecture.embedding_rows(skeleton)
