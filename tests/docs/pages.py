"""The manual's pages, and the examples in them. CONTRIBUTING.md explains the marks."""

import dataclasses
import re

from markdown_it import MarkdownIt

from servers import REPOSITORY

PAGES = sorted([*REPOSITORY.glob("*.md"), *REPOSITORY.glob("docs/*.md")])
LANGUAGES = ("python", "sh")
_INERT = ("text", "console", "json", "yaml", "toml", "proto", "promql", "ini", "nginx", "")
_MARK = re.compile(
    r"<!-- (?:(?P<kind>not run|run without|file): (?P<value>.+)|(?P<output>output)) -->\n?"
    r"|<!-- hidden (?P<language>python|sh)\n(?P<code>(?s:.*))-->\n?"
)


@dataclasses.dataclass
class Example:
    line: int
    """Of its code's start, from 0."""
    language: str
    code: str
    file: str | None = None
    """Where to save it, in place of running it."""
    output: str | None = None


def name(page):
    return str(page.relative_to(REPOSITORY))


def tokens(text):
    return MarkdownIt("commonmark").enable("table").parse(text)


def inline_tokens(text):
    return [child for token in tokens(text) for child in token.children or ()]


def examples(text):
    """Those that are to be run, in order."""
    found, mark = [], {}
    for token in tokens(text):
        line = token.map and token.map[0] + 1
        assert not mark or token.type == "fence", f"line {line}: a mark needs a block below it"
        if token.type == "html_block" and re.match("<!-- *[a-z]", token.content):
            match = _MARK.fullmatch(token.content)
            assert match, f"line {line}: there is no mark like {token.content!r}"
            if match["language"]:
                found.append(Example(line, match["language"], match["code"]))
            else:
                mark = {match["kind"] or match["output"]: match["value"]}
        elif token.type == "fence":
            assert token.info in LANGUAGES + _INERT, f"line {line}: would {token.info!r} be run?"
            if "output" in mark:
                found[-1].output = token.content
            elif "file" in mark or (token.info in LANGUAGES and "not run" not in mark):
                code = token.content
                for command in mark.get("run without", "").replace(",", " ").split():
                    code = re.sub(rf"(?m)^{re.escape(command)} .*", "", code)
                found.append(Example(line, token.info, code, mark.get("file")))
            mark = {}
    return found
