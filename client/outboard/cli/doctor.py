"""`outboard doctor`."""

from __future__ import annotations

import contextlib
import dataclasses
import textwrap
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from rich.text import Text

from outboard.cli.options import AddressOption, JsonOption
from outboard.cli.output import open_console, print_json
from outboard.cli.quantities import duration_option
from outboard.cli.text import printable
from outboard.formatting import counted

if TYPE_CHECKING:
    from outboard.doctor.findings import Finding

_COLOURS = {"ok": "green", "warning": "yellow", "failed": "bold red"}


def doctor(
    address: AddressOption = None,
    timeout: Annotated[
        float, duration_option(None, "How long one check may take.", "30s", least=1)
    ] = 30,
    as_json: JsonOption = False,
) -> None:
    """Check this installation and the way to a server, and say how to fix what fails."""
    from outboard.doctor import examine  # NumPy and gRPC stay out of `serve`'s supervisor

    console, findings = open_console(), []
    with contextlib.closing(examine(address, timeout)) as found:
        for finding in found:
            findings.append(finding)
            if not as_json and finding.verdict != "skipped":
                _show(console, finding)
    has_failed = any(each.verdict == "failed" for each in findings)
    if as_json:
        print_json({"ok": not has_failed, "checks": list(map(dataclasses.asdict, findings))})
    else:
        console.print("", _summary(findings), sep="\n")
    raise typer.Exit(has_failed)


def _show(console: Console, finding: Finding) -> None:
    head = Text.assemble((f"{finding.verdict:9}", _COLOURS[finding.verdict]), f"{finding.check:10}")
    room = max(console.width - len(head), 20)
    for text in (finding.detail, *finding.notes, finding.fix):
        for line in textwrap.wrap(printable(text), room, break_on_hyphens=False):
            console.print(head + Text(line, "bold" if text == finding.fix else ""))
            head = Text(" " * len(head))


def _summary(findings: list[Finding]) -> str:
    failed, warnings, skipped = (
        [each.check for each in findings if each.verdict == verdict]
        for verdict in ("failed", "warning", "skipped")
    )
    if failed:
        unchecked = f" Not checked: {', '.join(skipped)}." if skipped else ""
        return f"Failed: {', '.join(failed)}.{unchecked}"
    return f"It works, with {counted(len(warnings), 'warning')}." if warnings else "It works."
