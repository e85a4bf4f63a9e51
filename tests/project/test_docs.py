"""The manual's commands and snippets run, and its links and options exist."""

import re
import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest

import tempreg
from tempreg.cli import build_app, main
from tempreg.data.features import Features
from tempreg.encoders import Encoder
from tempreg.settings.encoder import EncoderOptions

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
CODE_BLOCK = re.compile(r"^```(python|sh)\n(.*?)^```", re.M | re.S)
EXECUTABLE_PAGES = [page for page in PAGES if CODE_BLOCK.search(page.read_text())]
ROWS_PER_PERIOD = 25
"""Enough for each vendor to have the 100 rows that `trust` needs to judge it."""


def get_page_name(page):
    return page.name


@pytest.fixture(scope="module", autouse=True)
def _encode_each_text_once():
    """Every page reads the same tickets, and encoding them would be nearly all of its time."""
    encode = Encoder.encode
    caches = {}

    def encode_new_texts(encoder, features):
        if features.texts is None or not len(features):
            return encode(encoder, features)
        key = EncoderOptions.from_options(dict(encoder.options)), encoder.runtime
        encoder, embeddings = caches.setdefault(key, (encoder, {}))
        if new_texts := [text for text in features.texts if text not in embeddings]:
            encoded = encode(encoder, replace(features, texts=np.array(new_texts, object)))
            embeddings.update(zip(new_texts, encoded.numbers, strict=True))
        return Features.from_embeddings(np.stack([embeddings[text] for text in features.texts]))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Encoder, "encode", encode_new_texts)
        yield


@pytest.mark.system
@pytest.mark.parametrize("page", EXECUTABLE_PAGES, ids=get_page_name)
def test_page_blocks_run_in_order(page, registry, monkeypatch):
    tempreg.generate_tickets(rows_per_period=ROWS_PER_PERIOD).to_csv("tickets.csv", index=False)
    module = ModuleType("manual_page")  # A stored estimator is imported by its module's name.
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for language, block in CODE_BLOCK.findall(page.read_text()):
        if language == "python":
            exec(block, vars(module))
            continue
        for line in block.replace("\\\n", " ").splitlines():
            program, *arguments = shlex.split(line, comments=True) or [None]
            exit_code = (
                main(arguments) if program == "tempreg" else subprocess.call(line, shell=True)
            )
            assert exit_code == (3 if "# exits 3" in line else 0), line


@pytest.mark.parametrize("page", [*PAGES, *sorted(ROOT.glob("C*.md"))], ids=get_page_name)
def test_link_targets_exist(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / target if target else page).read_text()
        headings = [
            re.sub(r"[^\w -]", "", heading).replace(" ", "-")
            for heading in re.findall(r"^#+ (.*)", text.lower(), re.M)
        ]
        assert not anchor or anchor in headings, f"{target}#{anchor}"


def test_reference_lists_every_command_and_public_name():
    reference = (ROOT / "docs/reference.md").read_text()
    names = [*(command for command in build_app() if not command.startswith("-")), *tempreg.__all__]
    assert [name for name in names if f"`{name}" not in reference] == []
