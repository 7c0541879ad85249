"""`greenroom serve`: a service in the foreground."""

import logging
from typing import Any

import click

from greenroom.serving.server import bind, serve
from greenroom.serving.spec import DEFAULT_REWARD_MODEL, ServiceSpec, find_folder, read_context
from greenroom.settings.target import DEFAULT_IDLE_SECONDS
from greenroom.submission.generation import GenerationParams


@click.command("serve")
@click.argument("path")
@click.option("--port", type=click.IntRange(0, 65535), default=8000, show_default=True, help="0: any free.")
@click.option("--host", default="127.0.0.1", show_default=True, help="Off loopback, set GREENROOM_API_KEY.")
@click.option("--device", default="auto", show_default=True, help="auto, cpu, cuda or cuda:N.")
@click.option(
    "--reward-model",
    default=DEFAULT_REWARD_MODEL,
    show_default=True,
    help="A Hub id, a folder, or a URL that ends in /classify.",
)
@click.option(
    "--engine-url", help="An OpenAI-compatible server that has the model. PATH then needs no weights."
)
@click.option("--exact", is_flag=True, help="Leave out the fast kernels, which round their input.")
@click.option(
    "--idle-seconds",
    type=click.FloatRange(0),
    default=DEFAULT_IDLE_SECONDS,
    show_default=True,
    help="Unload the models after this long without a request. 0: never.",
)
def serve_command(path: str, port: int, host: str, idle_seconds: float, **settings: Any) -> None:
    """Serve the model at PATH, a folder or a file:// URI, until Ctrl-C. It is named as its folder is."""
    folder = find_folder(path, with_weights=not settings["engine_url"])
    spec = ServiceSpec(
        model_name=folder.name,
        aliases=(path,),
        model_path=str(folder),
        generation=GenerationParams().fitted_to(read_context(folder)),
        idle_seconds=idle_seconds or None,
        **settings,
    )
    logging.basicConfig(format="%(message)s")
    logging.getLogger("greenroom").setLevel(logging.INFO)
    with bind(host, port) as listener:
        serve(spec, listener)
