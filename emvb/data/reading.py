"""The options of `read_table`, checked once and handed on together."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, fields
from typing import Any

from emvb.errors import InputError, require_keywords

_DELIMITER_NAMES = {"tab": "\t", r"\t": "\t", "space": " ", "comma": ",", "semicolon": ";"}


@dataclass(frozen=True)
class Reading:
    """What the user has said about a file. Whatever is None is worked out from the file itself."""

    delimiter: str | None = None
    decimal: str | None = None
    header: bool | None = None
    skip: int | None = None
    sheet: str | int | None = None
    encoding: str | None = None
    na: tuple[str, ...] = ()

    @classmethod
    def of(
        cls, delimiter: str | None = None, na: str | Iterable[str] | None = None, **others: Any
    ) -> "Reading":
        """From the keywords of `read_table`."""
        require_keywords(others, [each.name for each in fields(cls)])
        spellings = (na,) if isinstance(na, str) else tuple(map(str, na or ()))
        return cls(_DELIMITER_NAMES.get(delimiter or "", delimiter), na=spellings, **others)

    def __post_init__(self) -> None:
        if self.delimiter is not None and not re.fullmatch(r"[\t !#-~]", self.delimiter):
            raise InputError(
                f"--delimiter must be one ASCII character, tab or space, not {self.delimiter!r}"
            )
        if self.decimal not in (None, ".", ","):
            raise InputError(f"--decimal must be . or , and not {self.decimal!r}")
        if self.skip is not None and self.skip < 0:
            raise InputError(f"--skip must be 0 or more, not {self.skip}")
        try:
            "".encode(self.encoding or "utf-8")
        except LookupError:
            raise InputError(f"--encoding {self.encoding} is not a known text encoding") from None

    def refuse(self, kind: str, *options: str) -> None:
        """Raise if any of the options was given, since they mean nothing for this kind of file."""
        for option in options:
            if getattr(self, option) not in (None, ()):
                raise InputError(f"--{option} does not apply to {kind}")
