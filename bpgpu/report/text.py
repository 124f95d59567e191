"""Format column and class names as plot labels."""

from bpgpu.storage.table_writer import escape_controls

_INVALID_XML_CHARACTERS = dict.fromkeys([0xFFFE, 0xFFFF], "\N{REPLACEMENT CHARACTER}")


def format_label(name: object, max_length: int = 28) -> str:
    """Return `name` as literal Matplotlib text, with mathtext and control characters escaped.

    A name longer than `max_length` is elided in the middle.
    """
    text = escape_controls(name).translate(_INVALID_XML_CHARACTERS)
    if len(text) > max_length:
        text = f"{text[: max_length - max_length // 2 - 1]}…{text[-(max_length // 2) :]}"
    return text.replace("$", r"\$")
