"""Runs the Python code of the manual's task pages: `python -m tests.manual [page.md ...]`."""

import os
import re
import sys
import tempfile
from pathlib import Path

DOCS = Path(__file__).resolve().parent.parent / "docs"
# These are for look-up. Every other page starts with code that runs by itself.
REFERENCE = {"api", "architecture", "benchmarks", "method", "migrating", "troubleshooting"}
REFERENCE |= {"choosing", "classification_tables", "regression_tables"}
# On these, each block goes on from the last.
WHOLE = {"counts", "networks"}


def main(pages):
    for page in pages or sorted(p for p in DOCS.glob("*.md") if p.stem not in REFERENCE):
        blocks = re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
        code = "\n".join(blocks if page.stem in WHOLE else blocks[:1])
        print(f"{page.name}:", flush=True)
        with tempfile.TemporaryDirectory() as folder:
            os.chdir(folder)
            exec(compile(code, page.name, "exec"), {"__name__": "__main__"})
            os.chdir(DOCS)


if __name__ == "__main__":
    main([Path(name).resolve() for name in sys.argv[1:]])
