"""`ctrlr serve`."""

import click

from ctrlr.cli.command import Call, command
from ctrlr.config.serve import ServeOptions
from ctrlr.errors import import_extra


@command(
    "serve",
    ServeOptions,
    examples="""
        ctrlr serve model.ctrlr --port 8000 --workers 4
        curl localhost:8000/score -d '{"rows": [{"site": "news", "ad": 7}]}'
        curl localhost:8000/score -d '{"context": {"site": "news"}, "candidates": [{"ad": 7}]}'
    """,
)
@click.argument("model_path", metavar="MODEL")
def main(call: Call, model_path: str) -> None:
    """Score raw rows over HTTP, and switch models when the file is replaced."""
    options = call.options(ServeOptions)

    def announce(url: str, digest: str) -> None:
        call.console.say(f"Serving {model_path} (model {digest}) on {url}")
        call.console.json({"url": url, "model": digest})

    import_extra("ctrlr.serving.server", "serve", "Serving").serve(model_path, options, announce)
