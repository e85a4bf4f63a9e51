"""Generate the files derived from tempreg/settings: ``python -m tests.project.generate``.

After a merge conflict in one of them, run this again. It does not read them.
"""

import re
import subprocess
import sys
import textwrap
from collections import defaultdict
from itertools import groupby
from pathlib import Path

from tempreg.settings.base import format_flag
from tempreg.settings.commands import COMMAND_OPTIONS, SIGNATURE_OPTIONS, list_options

ROOT = Path(__file__).parents[2]
NOTICE = "Generated from tempreg/settings by `python -m tests.project.generate`. Do not edit."
KEYWORDS_PATH = "tempreg/settings/keywords.py"

INTRODUCTION = """\
# Options

In Python, write an option with underscores: `--min-rows 20` is `min_rows=20`. Where an option takes
several values, write `a,b` on the command line and a list in Python. Where no default is shown, the
meaning says what happens without the option.

A command's own arguments, such as `--data` and `--output`, are in `tempreg COMMAND --help`.
`load`, `Predictor.predict` and `discrepancy_matrix` exist only in Python.
"""


def render_keywords():
    """Return a TypedDict for each group of options, and one for each function that joins them."""
    names_by_body = {}
    group_classes = []
    command_classes = []
    for command, groups in COMMAND_OPTIONS.items():
        options = [
            option for option in list_options(groups) if option.name not in SIGNATURE_OPTIONS
        ]
        stem = re.sub(r"[-_.]", "", command.title())
        base_names = []
        for owner, members in groupby(options, lambda option: option.owner):
            body = "".join(map(_render_key, members))
            if body not in names_by_body:
                name = f"_{owner.__name__}"
                names_by_body[body] = name + stem * (name in names_by_body.values())
                group_classes.append(
                    f"class {names_by_body[body]}(TypedDict, total=False):\n{body}"
                )
            base_names.append(names_by_body[body])
        command_classes.append(
            f"class {stem}Keywords({', '.join(base_names)}):\n"
            f'    """The options of ``{command}``."""\n'
        )
    code = "\n".join([*group_classes, *command_classes])
    source = (
        f'"""The types of each function\'s ``**options``. None means not given.\n\n'
        f'{NOTICE}\n"""\n\n'
        "from collections.abc import Iterable\nfrom pathlib import Path\n"
        f"from typing import {'Any, ' * bool(re.search(r'Any *[]|]', code))}Literal, TypedDict\n"
        f"{code}"
    )
    formatter = [sys.executable, "-m", "ruff", "format", "--stdin-filename", KEYWORDS_PATH]
    return subprocess.check_output(formatter, input=source, text=True, cwd=ROOT)


def _render_key(option):
    default = "" if option.default is None else f" Default: {option.field.default!r}."
    lines = textwrap.wrap(option.field.description + default, 88)
    text = "\n    ".join(lines + [""] * (len(lines) > 1))
    return f'    {option.name}: {option.type_hint} | None\n    """{text}"""\n'


def render_options_page():
    """Return the manual's page of options."""
    sections = defaultdict(lambda: defaultdict(list))
    for command, groups in COMMAND_OPTIONS.items():
        for option in list_options(groups):
            default = {None: "", "False": "off", "True": "on"}.get(
                option.default, f"`{option.default}`"
            )
            help_text = re.sub(r"--[a-z][a-z-]*", r"`\g<0>`", option.help_text).replace("|", r"\|")
            sections[option.heading][f"`{format_flag(option.name)}`", default, help_text].append(
                command
            )
    lines = [INTRODUCTION, f"<!-- {NOTICE} -->"]
    for heading, rows in sections.items():
        lines += ["", f"## {heading}", "", "| option | default | meaning | commands |"]
        lines.append("| --- | --- | --- | --- |")
        lines += [
            f"| {' | '.join(row)} | {', '.join(commands)} |" for row, commands in rows.items()
        ]
    return "\n".join(lines) + "\n"


RENDERERS_BY_PATH = {KEYWORDS_PATH: render_keywords, "docs/options.md": render_options_page}

if __name__ == "__main__":
    for path, render in RENDERERS_BY_PATH.items():
        (ROOT / path).write_text(render(), encoding="utf-8")
