"""Runs the manual's code, each page's `python` blocks in turn. A `py` block is only a fragment.

    python -m tests.manual [--write] [page.md ...]

What a block prints stands in a `text` block after it, and what it draws in a picture after that.
With `--write`, both are renewed.
"""

import argparse
import io
import os
import re
import tempfile
from contextlib import redirect_stdout
from pathlib import Path

import keras
from matplotlib import pyplot

DOCS = Path(__file__).resolve().parent.parent / "docs"
BLOCK = re.compile(
    r"```python\n(?P<code>.*?)```\n(?:\n```text\n(?P<shown>.*?)```\n)?"
    r"(?=\n!\[[^]]*\]\((?P<picture>[^)]+)\)|)",
    re.DOTALL,
)


def run(page, write):
    names = {"__name__": "__main__"}

    def renewed(block):
        with redirect_stdout(io.StringIO()) as stream:
            exec(compile(block["code"], page.name, "exec"), names)
        printed = stream.getvalue()
        assert write or bool(printed) == bool(block["shown"]), f"{page.name} omits: {printed}"
        if write and block["picture"] and pyplot.get_fignums():
            pyplot.gcf().set_size_inches(7, 3)
            pyplot.savefig(page.parent / block["picture"], dpi=100, bbox_inches="tight")
        pyplot.close("all")
        return f"```python\n{block['code']}```\n" + f"\n```text\n{printed}```\n" * bool(printed)

    print(page.name, flush=True)
    keras.utils.set_random_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        text = BLOCK.sub(renewed, page.read_text(encoding="utf-8"))
        os.chdir(DOCS)
    if write:
        page.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--write", action="store_true")
    parser.add_argument("pages", nargs="*", type=lambda name: Path(name).resolve())
    arguments = parser.parse_args()
    pyplot.switch_backend("agg")
    for page in arguments.pages or sorted(DOCS.rglob("*.md")):
        run(page, arguments.write)
