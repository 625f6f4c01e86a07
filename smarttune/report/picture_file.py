"""The file that a command's `--plot` writes."""

import io
import re
from pathlib import Path
from typing import Any

from smarttune.core.errors import InputError
from smarttune.core.files import has_content, read_user_file, write_user_file
from smarttune.core.libraries import import_extra

_FORMATS = ("png", "svg", "pdf")
# It is in each plot's metadata, and shows that a file may be replaced.
_CREATOR = re.compile(rb"smarttune \w+ --plot")


class PictureFile:
    """A file for a picture. It is checked at once, before the work of drawing."""

    def __init__(self, file: str) -> None:
        import_extra("matplotlib", "plots")
        self.path = path = Path(file if Path(file).suffix else f"{file}.png")
        self._format = path.suffix[1:].lower()
        if self._format not in _FORMATS:
            raise InputError(f"cannot write {path}: name a .png, .svg or .pdf file")
        is_default = path == Path("smarttune.png")
        if has_content(path) and not is_default and not _CREATOR.search(read_user_file(path)):
            advice = "Name another file, or remove it first"
            raise InputError(f"{path} is no plot of smarttune, so it is left alone. {advice}")

    def save(self, figure: Any, command: str) -> None:
        picture = io.BytesIO()
        figure.savefig(picture, format=self._format, dpi=100, metadata={"Creator": f"smarttune {command} --plot"})
        write_user_file(self.path, picture.getvalue())
