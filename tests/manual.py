"""Reads the Python blocks of the manual's pages."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def extract_python(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S))
