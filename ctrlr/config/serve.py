"""The options of serve."""

from dataclasses import dataclass

from ctrlr.config.options import Options, integer, option, text


@dataclass(frozen=True)
class ServeOptions(Options):
    host: str = option(
        "127.0.0.1", text("ADDRESS"), "Where to listen. There is no authentication or TLS."
    )
    port: int = option(8000, integer(0, 65535), "The port, or 0 for any that is free.")
    workers: int = option(1, integer(1, 1024), "Processes that score. They share the model.")
    temp_dir: str | None = option(
        None, text("FOLDER"), "Where the server's copy of the model goes. Default: the system's."
    )
