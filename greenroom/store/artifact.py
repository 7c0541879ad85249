"""An artifact: weights, which commits can share, with one commit's own small files.

weights/KEY/      what a job builds: shards, their index and config.json
artifacts/KEY/    links to those, and the tokenizer, chat template and generation config
"""

from greenroom.schema import Value

WEIGHTS = "weights"
ARTIFACTS = "artifacts"


def weights_prefix(key: str) -> str:
    return f"{WEIGHTS}/{key}"


def artifact_prefix(key: str) -> str:
    return f"{ARTIFACTS}/{key}"


class Artifact(Value):
    uri: str
    bytes: int
    key: str
    weights_key: str
