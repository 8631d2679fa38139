"""`--help` in sections. Typer can group only with rich, whose boxes are slow to import and waste a narrow window."""

from typing import Any

from typer.core import TyperCommand, TyperGroup

# A command that is not named here is listed last.
_COMMAND_SECTIONS = {
    "Get started": ("setup", "chat", "run", "connect"),
    "Serve": ("serve", "start", "stop", "restart", "ps", "logs", "service"),
    "Saved set-ups (distributions)": ("list", "show", "configure", "rm", "install", "validate", "schema", "export"),
    "Models": ("models", "pull", "quantize"),
    "Plan and measure": ("plan", "bench", "doctor"),
}


def _write(formatter: Any, sections: dict[str, list[tuple[str, str]]]) -> None:
    for title, rows in sections.items():
        if rows:
            with formatter.section(title):
                formatter.write_dl(rows, col_max=min(30, formatter.width // 3))


# Typer's releases keep click's types in different places, so contexts and formatters are Any.
class SectionedCommand(TyperCommand):
    """An option's `rich_help_panel` names its section."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for parameter in self.get_params(ctx):
            if row := parameter.get_help_record(ctx):
                plain = "Arguments" if parameter.param_type_name == "argument" else "Options"
                sections.setdefault(getattr(parameter, "rich_help_panel", None) or plain, []).append(row)
        _write(formatter, sections)


class SectionedProgram(TyperGroup):
    """Lists the commands by what they are for, and before the options."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        # Each first sentence is wrapped, where click would cut it short.
        summaries = {name: each.get_short_help_str(200) for name, each in self.commands.items() if not each.hidden}
        sections = {
            title: [(name, summaries.pop(name)) for name in names if name in summaries]
            for title, names in _COMMAND_SECTIONS.items()
        }
        options = [row for parameter in self.get_params(ctx) if (row := parameter.get_help_record(ctx))]
        _write(formatter, {**sections, "More": list(summaries.items()), "Options": options})
