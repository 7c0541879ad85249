"""Submissions in any state, made without running the pipeline."""

import hashlib
import subprocess
import sys

from greenroom.settings import Settings
from greenroom.storage.artifacts.artifact import Artifact, Manifest, StoredFile, write_manifest
from greenroom.storage.artifacts.factory import open_store
from greenroom.storage.records.results import Decision
from greenroom.submission.submission import Submission
from greenroom.system.digests import key_of
from greenroom.system.processes import Process


def pending(registry, repo="org/name", flow_run_id=None):
    return registry.register(Submission(model_repo=repo), Settings(), by="a test", flow_run_id=flow_run_id)


def deployed(registry, repo="org/name", **fields):
    """It has shipped, as far as its record tells. There is no service."""
    url, fields = "http://127.0.0.1:1", {"decision": Decision(verdict="ship", gates=()), **fields}
    return registry.update(
        pending(registry, repo).submission_id,
        lambda record: record.moved_to("deployed", by="a test", why="set up", service_url=url).changed(
            **fields
        ),
    )


def stored_artifact(weights="weights", template="template", settings=None):
    store, weights_key, key = open_store(settings or Settings()), key_of(weights), key_of(weights, template)
    data = weights.encode()
    file = StoredFile(bytes=len(data), sha256=hashlib.sha256(data).hexdigest())
    manifest = Manifest(weights_key=weights_key, profile="none", damage=None, files={"shard": file})
    for prefix in (f"weights/{weights_key}", f"artifacts/{key}"):
        store.write(f"{prefix}/shard", data)
        write_manifest(store, prefix, manifest)
    return Artifact(uri=store.uri(f"artifacts/{key}"), bytes=len(data), key=key, weights_key=weights_key)


def dead_process():
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as child:
        process = Process.of(child.pid)
        child.kill()
    return process
