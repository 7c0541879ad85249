"""The names that people's programs use. public_names.yaml has them, so losing one fails even if its page goes too."""

import importlib
import inspect
from pathlib import Path
from unittest.mock import MagicMock

import click
import pytest
import yaml

from greenroom import blocks, errors
from greenroom.cli.main import greenroom
from greenroom.pipeline.public_record import public_record
from greenroom.serving.http.app import create_app as create_service
from greenroom.settings import Settings
from greenroom.submission.submission import Submission
from greenroom.web.access import Tokens
from greenroom.web.gateway import create_app as create_gateway
from tests.support.records import deployed
from tests.support.requirements import ROOT

PROMISED = yaml.safe_load(Path(__file__).with_name("public_names.yaml").read_text())


def commands(command=greenroom, name="greenroom"):
    found = {name: [flag for option in command.params for flag in (*option.opts, *option.secondary_opts)]}
    found[name] = [flag for flag in found[name] if flag.startswith("-")]
    for verb in command.list_commands(None) if isinstance(command, click.Group) else ():
        found |= commands(command.get_command(None, verb), f"{name} {verb}")
    return found


def keys():
    def below(schema, place):
        for part in (schema, *schema.get("anyOf", ())):
            if "$ref" in part:
                yield from below(definitions[part["$ref"].rpartition("/")[2]], place)
            elif "properties" in part:
                yield place, list(part["properties"])
                for key, inner in part["properties"].items():
                    yield from below(inner, f"{place}.{key}")

    schemas = {"platform": Settings.model_json_schema(), "submission": Submission.model_json_schema()}
    definitions = schemas["platform"]["$defs"] | schemas["submission"]["$defs"]
    return {place: names for file, schema in schemas.items() for place, names in below(schema, file)}


def routes(registry):
    def of(app):
        return [
            f"{method.upper()} {path}" for path, each in app.openapi()["paths"].items() for method in each
        ]

    service = create_service(MagicMock(), None)
    return {"gateway": of(create_gateway(registry, Tokens())), "service": of(service.app)}


def python():
    found = {
        "greenroom.blocks": blocks.__all__,
        "greenroom.errors": [name for name in vars(errors) if name.endswith("Error")],
    }
    for deployment in yaml.safe_load((ROOT / "prefect.yaml").read_text())["deployments"]:
        module, _, name = deployment["entrypoint"].rpartition(".")
        flow = getattr(importlib.import_module(module), name)
        found[deployment["entrypoint"]] = list(inspect.signature(flow.fn).parameters)
    return found


def names_in_the_code(registry):
    return {
        "commands": commands(),
        "keys": keys(),
        "routes": routes(registry),
        "record": {"fields": list(public_record(deployed(registry)))},
        "python": python(),
    }


def flat(groups):
    return {(group, name) for group, names in groups.items() for name in (group, *names)}


@pytest.mark.parametrize("kind", PROMISED)
def test_no_name_is_lost_and_each_new_one_is_listed(kind, registry):
    promised, found = flat(PROMISED[kind]), flat(names_in_the_code(registry)[kind])
    assert promised - found == set(), (
        "People's programs may use these. Keep them, or say in CHANGELOG.md what to do."
    )
    assert found - promised == set(), "Add these to public_names.yaml."
