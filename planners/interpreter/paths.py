r"""Arguments that their parameter shows to be paths.

"src\tests" alone could as well hold a tab. But no file has one in its name, so there it is a backslash.
"""

import re
from typing import Any

from fanjoin.kernel.tools.tool import AnyTool

_WORDS = "path|filepath|filename|file_name|dir|dirname|directory|folder|cwd"
_LAST_WORD = r"(?:\A|_|(?<=[a-z])(?=[A-Z]))(?i:{})\Z"
_PATH_NAME = re.compile(_LAST_WORD.format(_WORDS))
# A parameter named `file` may as well take a file's text, so its value must also end like a file's name.
_FILE_NAME = re.compile(_LAST_WORD.format("file"))
_ENDS_IN_EXTENSION = re.compile(r"\A[^,;@=\"]*\.[a-zA-Z*]\w{0,7}\Z")
_PATH_FORMATS = ("path", "file-path", "directory-path")
_ESCAPES = str.maketrans(
    {"\a": r"\a", "\b": r"\b", "\f": r"\f", "\n": r"\n", "\r": r"\r", "\t": r"\t", "\v": r"\v"}
)
# A slash, or a line break where no folder's name ends or begins: these are several paths, or a file's text.
_NO_WINDOWS_PATH = re.compile(r"/|\n(?![a-z0-9_])|(?:[\s,;!?]|\w\.[a-zA-Z]{0,4})\n")


def with_backslashes(tool: AnyTool, name: str, value: Any) -> Any:
    """A value that a model wrote for a parameter. If it is a path, its escapes are undone."""
    if type(value) is not str or value.isprintable() or _NO_WINDOWS_PATH.search(value):
        return value
    schema = tool.schema.get("properties", {}).get(name)
    is_path = (
        _PATH_NAME.search(name)
        or (_FILE_NAME.search(name) and _ENDS_IN_EXTENSION.match(value))
        or (isinstance(schema, dict) and schema.get("format") in _PATH_FORMATS)
    )
    return value.translate(_ESCAPES) if is_path else value
