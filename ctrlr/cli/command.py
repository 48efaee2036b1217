"""What all commands share: flags made from option classes, --config, --json and --quiet."""

import inspect
import pkgutil
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import click

from ctrlr.cli.console import Console
from ctrlr.config import options
from ctrlr.config.files import COMMANDS, load_config
from ctrlr.config.options import SIZE, SWITCH, AnyOptions, Kind, Option, Options, options_of
from ctrlr.errors import UsageError, readable_size

if TYPE_CHECKING:
    from ctrlr.io.inputs import Input
    from ctrlr.models.trained import TrainedModel
    from ctrlr.runtime.outputs import Guard

Args = tuple[str, ...]

_LAST_GROUPS = ("Reading", "Resources", "General")
_SWITCHES = {
    "--force": "Replace files that ctrlr did not write, or of another kind. Never an input.",
    "--json": "Print one JSON object instead of text.",
    "--quiet": "Leave out progress and summaries.",
}


class Call(Console):
    """One use of a command. Its methods import what they need, so that --help stays instant."""

    def __init__(self, values: Mapping[str, Any], config: str | None, general: dict[str, Any]):
        """It takes the flags that all commands have out of `general`."""
        super().__init__(general.pop("quiet"), general.pop("json"), general.get("output") == "-")
        self.values = values  # what flags and the config set, by name
        self.config = config  # what --config names
        self._force = general.pop("force", False)

    def options(self, cls: type[AnyOptions]) -> AnyOptions:
        return cls.parse(self.values)

    def inputs(self, patterns: Sequence[str]) -> list["Input"]:
        from ctrlr.io.inputs import find_inputs

        return find_inputs(patterns) if patterns else []

    def model(self, path: str) -> "TrainedModel":
        from ctrlr.persistence.model_file import load_model

        return load_model(path)

    def guard(self, inputs: Sequence["Input"] = (), *others: str | None) -> "Guard":
        """For the outputs of a command that reads these, and its config."""
        from ctrlr.io.inputs import paths_of
        from ctrlr.runtime.outputs import Guard

        tables = [path for _, path in options.assigned(self.values.get("lookup", ()))]
        return Guard((self.config, *others, *tables, *paths_of(inputs)), self._force, self.config)


class _Value(click.ParamType):  # type: ignore[type-arg]
    def __init__(self, kind: Kind) -> None:
        self.name = kind.metavar
        self._kind = kind

    def parse(self, value: Any) -> Any:
        # Each use of a flag that repeats gives a tuple, and the tuples are then joined.
        nested = self._kind.repeats and not isinstance(value, str)
        return self._kind.parse([value] if nested else value)

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        try:
            return self.parse(value)
        except ValueError as error:
            self.fail(str(error), param, ctx)


class Flag(click.Option):
    """The flag for a declared option. It has no default: that is the option class's to say."""

    def __init__(self, declared: Option) -> None:
        self.group = declared.group
        kind, default, flag = declared.kind, declared.default, options.flag_of(declared.name)
        if kind is SWITCH:
            spelling = f"{flag}/--no-{flag[2:]}" if default is not False else flag
            super().__init__([spelling], is_flag=True, default=None, help=declared.help)
            return
        if kind is SIZE:
            default = readable_size(default)
        elif isinstance(default, tuple):
            default = ",".join(map(str, default)) or None
        super().__init__(
            [flag],
            type=_Value(kind),
            metavar=kind.metavar,
            multiple=kind.repeats,
            help=declared.help + ("" if default is None else f" Default: {default}."),
        )


class _General(click.Option):
    group = "General"


def _as_default(param: click.Parameter, value: Any, place: str) -> Any:
    """A config's value for a flag. click would take any type for a switch or a file's name."""
    items = value if param.multiple and isinstance(value, list) else [value]
    try:
        if isinstance(param.type, _Value):
            for item in items:  # click does so again, but would blame the flag
                param.type.parse(item)
        else:
            kind = SWITCH if getattr(param, "is_flag", False) else options.text("FILE")
            items = [kind.parse(item) for item in items]
    except ValueError as error:
        raise UsageError(f"{place}: {error}.") from None
    return items if param.multiple else items[0]


class Command(click.Command):
    """A command whose function takes a `Call`, then its own arguments. `command` makes one."""

    def __init__(
        self,
        *,
        params: list[click.Parameter],
        flags: Mapping[str, Flag],
        tables: Sequence[str],
        everyday: Collection[str],
        **settings: Any,
    ) -> None:
        eager: dict[str, Any] = {"is_eager": True, "expose_value": False}
        config = _General(["--config"], metavar="FILE|NAME", callback=self._load_config, **eager)
        config.help = "Options from a TOML file, or a packaged one. Flags win."
        writes = any(param.name in ("output", "report") for param in params)
        general = [
            _General([flag], is_flag=True, help=says)
            for flag, says in _SWITCHES.items()
            if writes or flag != "--force"
        ]
        all_help = _General(["--help-all"], is_flag=True, callback=self._show_all_help, **eager)
        all_help.help, all_help.hidden = "Show every option, by topic, and exit.", not everyday
        super().__init__(params=[*params, *flags.values(), config, *general, all_help], **settings)
        self._flags, self._tables, self._everyday = flags, tables, everyday

    def config_keys(self) -> dict[str, click.Parameter]:
        flags = (
            each for each in self.params if isinstance(each, click.Option) and each.expose_value
        )
        return {max(flag.opts, key=len)[2:].replace("-", "_"): flag for flag in flags}

    def _load_config(self, context: click.Context, _: click.Parameter, name: str | None) -> None:
        if name is None:
            return
        config, own = load_config(name), self.config_keys()
        context.default_map, context.meta["config"] = {}, name
        for table in (*self._tables, str(self.name)):
            borrowed = table != self.name
            known = {*load_command(table).config_keys(), *["data"] * (table == "run")}
            for key, value in config.values(table, known).items():
                # Another command's table lends its options, but not its files or its output.
                if key in own and (key in self._flags or not borrowed):
                    place = f"{name}: [{table}] {key.replace('_', '-')}"
                    context.default_map[str(own[key].name)] = _as_default(own[key], value, place)

    def invoke(self, context: click.Context) -> int | None:
        arguments = dict(context.params)
        values = {}
        for name, flag in self._flags.items():
            value = arguments.pop(name)
            if flag.multiple:
                value = sum(value, ()) or None
            if value is not None:
                values[name] = value
        call = Call(values, context.meta.get("config"), arguments)
        assert self.callback is not None
        with call.attached():
            status: int | None = self.callback(call, **arguments)
        return status

    def _show_all_help(self, context: click.Context, _: click.Parameter, wanted: bool) -> None:
        if wanted:
            context.meta["all help"] = True
            click.echo(context.get_help())
            context.exit()

    def format_options(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        brief = self._everyday and "all help" not in context.meta
        groups: dict[str, list[tuple[str, str]]] = {}
        for param in self.get_params(context):
            group = getattr(param, "group", "General" if "--help" in param.opts else "Options")
            if brief and isinstance(param, Flag):
                if param.name not in self._everyday:
                    continue
                group = "Options"
            if record := isinstance(param, click.Option) and param.get_help_record(context):
                groups.setdefault(group, []).append(record)
        last = {group: place for place, group in enumerate(_LAST_GROUPS)}
        for group in sorted(groups, key=lambda group: last.get(group, -1)):
            with formatter.section(group):
                formatter.write_dl(groups[group], col_max=26)

    def format_epilog(self, context: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Examples"):
            for line in inspect.cleandoc(self.epilog or "").splitlines():
                formatter.write(f"  {line}\n")


def command(
    name: str,
    *classes: type[Options],
    examples: str,
    without: Collection[str] = (),
    also_reads: Sequence[str] = (),
    kinds: Mapping[str, Kind] | None = None,
    everyday: Collection[str] = (),
) -> Callable[[Callable[..., int | None]], Command]:
    """Make a command with a flag for each option of `classes`, but those named in `without`.

    `also_reads` names other commands whose config tables apply too. `kinds` replaces what some
    flags accept. Given `everyday`, --help lists those flags and leaves the rest to --help-all.
    The function returns the exit status, or None for 0. It imports what it needs in its body, so
    that --help stays instant.
    """
    flags = {
        key: Flag(option._replace(kind=(kinds or {}).get(key, option.kind)))
        for key, option in options_of(*classes).items()
        if key not in without
    }
    return click.command(
        name, Command, flags=flags, tables=also_reads, everyday=everyday, epilog=examples
    )


def load_command(name: str) -> Command:
    found: Command = pkgutil.resolve_name(f"ctrlr.cli.{COMMANDS[name]}:{name}_command")
    return found


data_argument = click.argument("data", nargs=-1, required=True)
report_option: Callable[[Any], Any] = click.option(
    "--report", metavar="FILE.html", help="Also write a self-contained HTML report."
)


def output_option(metavar: str, help: str, default: str | None = None) -> Callable[[Any], Any]:
    settings: dict[str, Any] = {"required": True} if default is None else {"default": default}
    return click.option("-o", "--output", metavar=metavar, help=help, **settings)
