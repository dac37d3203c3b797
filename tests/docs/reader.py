"""A program that follows one page's examples in its working folder: reader.py PAGE EXAMPLES."""

import contextlib
import io
import json
import subprocess
import sys
import tempfile
from pathlib import Path

# Where a reader would open a second terminal, the server goes to the background.
_SHELL = r"""
set -euo pipefail
stop_serving() { [ -z "${served-}" ] || { kill "$served"; wait "$served"; served=; }; }
trap stop_serving EXIT
outboard() {
    [ "$1" = serve ] || { command outboard "$@"; return; }
    stop_serving
    unset OUTBOARD_ADDRESS
    : >serve.log
    (exec outboard "$@" >serve.log 2>&1) &
    served=$!
    until grep -q "serving " serve.log; do
        kill -0 "$served" || { cat serve.log >&2; exit 1; }
        sleep 0.05
    done
}
"""


class Terminal:
    """One shell for a whole page, so that its variables and its server last from block to block."""

    def __init__(self, shell, folder):
        self._shell = shell
        self._script, self._output = Path(folder, "block.sh"), Path(folder, "output")
        shell.stdin.write(_SHELL)

    def run(self, code, where):
        self._script.write_text(code)
        line = f"source '{self._script}' >'{self._output}' </dev/null; echo done"
        print(line, file=self._shell.stdin, flush=True)
        is_done = self._shell.stdout.readline()
        output = self._output.read_text()
        if not is_done:
            sys.exit(f"{output}{where}: the block ended with {self._shell.wait()}")
        return output


def follow(page, examples, terminal):
    names = {"__name__": "__main__"}
    for example in examples:
        code, where = example["code"], f"{page}:{example['line']}"
        if example["file"]:
            Path(example["file"]).write_text(code)
            continue
        if example["language"] == "python":
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                exec(compile("\n" * example["line"] + code, page, "exec"), names)
            output = printed.getvalue()
        else:
            output = terminal.run(code, where)
        if example["output"] not in (None, output):
            sys.exit(f"{where}: the block printed {output!r}, not {example['output']!r}")


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen("bash", stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as shell,
    ):
        follow(sys.argv[1], json.loads(sys.argv[2]), Terminal(shell, folder))
    sys.exit(shell.returncode)
