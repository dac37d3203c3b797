"""The options of `outboard serve` that say how other machines reach it."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

import typer

_PANEL = "Serving other machines"


def _option(flag: str, help: str, **details: Any) -> Any:
    variable = "OUTBOARD_" + flag.removeprefix("--").replace("-", "_").upper()
    details.setdefault("show_default", False)
    return typer.Option(flag, envvar=variable, help=help, rich_help_panel=_PANEL, **details)


AdvertiseOption = Annotated[
    str | None,
    _option(
        "--advertise",
        "The host to put in addresses, and the port if clients use another.",
        metavar="HOST[:PORT]",
        show_default="the host of --listen; for 0.0.0.0, this machine's IP address",
    ),
]
TlsOption = Annotated[bool, _option("--tls", "Use TLS on loopback or a Unix socket too.")]
TlsCertOption = Annotated[
    Path | None,
    _option(
        "--tls-cert",
        "Your own certificate and its chain, in PEM. It is read again when it changes.",
        metavar="FILE",
        show_default="a self-signed one",
    ),
]
TlsKeyOption = Annotated[
    Path | None,
    _option("--tls-key", "Its private key, unless that is in the same file.", metavar="FILE"),
]
TlsClientCaOption = Annotated[
    Path | None,
    _option(
        "--tls-client-ca",
        "Admit only clients with a certificate from these authorities, and a token.",
        metavar="FILE",
    ),
]
PlaintextOption = Annotated[
    bool,
    _option(
        "--plaintext",
        "Use no TLS beyond loopback, as behind a proxy that has its own. "
        "Clients that connect directly need OUTBOARD_ALLOW_PLAINTEXT=1.",
    ),
]
