"""`purvey doctor`: checks that a stack or a server is ready for production orders."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    """One result of a check. The field names are keys of `purvey doctor --json`."""

    status: Literal["pass", "warn", "fail", "skip"]
    detail: str
    fix: str = ""
