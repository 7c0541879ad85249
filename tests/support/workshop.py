"""Packaging without Prefect."""

import itertools
from functools import partial
from unittest.mock import patch
from uuid import uuid4

import pytest

from greenroom.errors import TransientError
from greenroom.flows import package_job
from greenroom.models.hub.repo import pin
from greenroom.packaging import artifacts
from greenroom.packaging.artifacts import assemble
from greenroom.packaging.build import Build
from greenroom.packaging.recipe import JobSpec
from greenroom.pipeline.preflight.model import inspect_model
from greenroom.quantization.chats import DamageText
from greenroom.quantization.damage import measure_damage
from greenroom.quantization.quantize import quantize_folder
from greenroom.settings import Settings
from greenroom.storage.artifacts.folder import FolderStore
from tests.quantization.models import CPU, file_bytes
from tests.support.hub import files_of

_NUMBERS = itertools.count()
_QUANTIZE, _DAMAGE = package_job.quantize, package_job.damage


def build_weights(
    recipe, store, target, run=lambda step, subject, work: work(), *, owner="owner", refresh=False, text=None
):
    """What the package job does. `run` takes the place of Prefect's engine, and is given each task's work."""
    settings = Settings(target=target)
    spec = JobSpec(owner=owner, recipe=recipe, settings=settings, refresh=refresh, flow_run_id=uuid4())

    def as_run(task):
        return lambda build, shard: run(task.name, shard, partial(task.fn, build, shard))

    with patch.multiple(package_job, quantize=as_run(_QUANTIZE), damage=as_run(_DAMAGE)):
        package_job.make_weights(
            Build(
                spec,
                store,
                partial(run, "download"),
                partial(run, "upload"),
                text,
            )
        )


class Workshop:
    """A model on the stand-in Hub, a store, and builds that note each piece of work."""

    def __init__(self, hub, folder, model, **repo_settings):
        self.hub, self.model, self.repo = hub, model, f"builds/model-{next(_NUMBERS)}"
        self.root, self.shared_memory = folder / "store", folder / "shm"
        self.store, self.done, self.most_held = FolderStore(self.root), [], 0
        self.subfolder, self.text, self.bound = None, DamageText.built_in(), None
        self.shared_memory.mkdir()
        hub.push(self.repo, files_of(model), **repo_settings)

    def recipe(self, profile):
        model = inspect_model(pin(self.repo, subfolder=self.subfolder), profile)
        model.problems.raise_any(self.repo)
        recipe = model.recipe.model_copy(update={"damage_text": self.text.name, "damage_bound": self.bound})
        return artifacts.with_known_digests(recipe, self.store)

    def artifact(self, profile="s0", **settings):
        """The folder that a service would load."""
        self.build(profile, **settings)
        assemble(recipe := self.recipe(profile), self.store)
        return self.root / "artifacts" / recipe.artifact_key

    def build(self, profile="s0", *, refresh=False, owner="owner", fail_at=None, before=None, **target):
        def run(step, subject, work):
            if before:
                before(step, subject)
            if fail_at == (step, subject):
                raise TransientError("injected")
            try:
                result = work()
            except TransientError:
                result = work()
            self.done.append((step, subject))
            self.most_held = max(self.most_held, self.held())
            return result

        self.done.clear()
        settings = {"shared_memory": str(self.shared_memory), "device": "cpu", **target}
        build_weights(
            self.recipe(profile), self.store, settings, run, owner=owner, refresh=refresh, text=self.text
        )
        return artifacts.stored_weights(self.recipe(profile), self.store)

    def held(self):
        """Bytes in shared memory, as a store would list them: files may vanish meanwhile."""
        return sum(found.bytes for found in FolderStore(self.shared_memory.parent).list("shm").values())

    def shards(self, step):
        return [name for done, name in self.done if done == step and name.endswith(".safetensors")]

    def assert_is_like_a_plain_run(self, manifest, profile):
        expected = self.root.parent / "expected"
        quantize_folder(self.model, expected, profile, CPU)
        (weights,) = (self.root / "weights").iterdir()
        stored = file_bytes(weights)
        assert stored.pop("greenroom.json")
        assert stored == file_bytes(expected)
        assert manifest.files.keys() == stored.keys()
        damage = artifacts.stored_damage(self.recipe(profile), manifest)
        assert damage.kl == pytest.approx(measure_damage(self.model, expected, CPU, self.text).kl, rel=1e-4)
        assert not list(self.shared_memory.iterdir())
