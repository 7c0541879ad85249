"""Inspecting a model: is it whole, and can this profile package it?"""

import hashlib
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import transformers

from greenroom.errors import BadInputError
from greenroom.hub.pin import AnySource
from greenroom.packaging.recipe import Recipe
from greenroom.preflight import architecture
from greenroom.preflight.files import CONFIG, json_object, select_files
from greenroom.preflight.headers import read_shapes
from greenroom.quantization import plan
from greenroom.quantization.profiles import Profile

_PARALLEL_READS = 8


@dataclass(frozen=True)
class Inspection:
    recipe: Recipe
    config: dict[str, Any]
    architecture: str
    parameters: int
    context: int | None
    tokenizer: transformers.PreTrainedTokenizerBase
    # Faults that did not stop the inspection, so that all of them can be told at once.
    problems: list[str]


def inspect_model(source: AnySource, profile: Profile) -> Inspection:
    files = select_files(source)
    with ThreadPoolExecutor(_PARALLEL_READS) as pool:
        contents = pool.map(source.read_whole, files.small)
        headers = pool.map(lambda shard: read_shapes(source, shard), files.shards)
        small = dict(zip(files.small, contents, strict=True))
        shapes = {name: shape for header in headers for name, shape in header.items()}
    config = json_object(small[CONFIG], f"{CONFIG} of {source.location}")
    skeleton = architecture.build_skeleton(config)
    tokenizer = _load_tokenizer(small)

    problems = architecture.shape_problems(skeleton, shapes)
    if len(tokenizer) > (rows := architecture.embedding_rows(skeleton)) and not problems:
        problems.append(
            f"The tokenizer has {len(tokenizer):,} tokens, but the embedding only {rows:,} rows. "
            "Call resize_token_embeddings(), or use the tokenizer that the model was trained with."
        )
    if profile != "none" and config.get("quantization_config"):
        problems.append("The model is already quantized. Submit the original, or use --profile none.")
    elif profile != "none" and not problems:
        problems += plan.refusals(config, shapes, profile)

    stored_bytes = sum(source.files[shard].bytes for shard in files.shards)
    digests = {name: hashlib.sha256(data).hexdigest() for name, data in small.items()}
    recipe = Recipe(
        source=source.only(files.all).with_digests(digests),
        files=files,
        profile=profile,
        estimated_bytes=stored_bytes
        if problems or profile == "none"
        else plan.estimated_bytes(config, shapes, profile),
    )
    return Inspection(
        recipe=recipe,
        config=config,
        architecture=type(skeleton).__name__,
        parameters=skeleton.num_parameters(),
        context=architecture.context_length(skeleton),
        tokenizer=tokenizer,
        problems=problems,
    )


def _load_tokenizer(small_files: dict[str, bytes]) -> transformers.PreTrainedTokenizerBase:
    with tempfile.TemporaryDirectory(prefix="greenroom-") as folder:
        for name, data in small_files.items():
            Path(folder, name).write_bytes(data)
        try:
            return transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:
            cause = str(error).replace(f"{folder}/", "").partition("\n")[0]
            raise BadInputError(f"The tokenizer does not load: {cause}. Save its files again.") from error
