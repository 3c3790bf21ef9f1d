"""Turns a file that an editor or a spreadsheet saved into text."""

import json


def decode_text(content: bytes) -> tuple[str, str]:
    """The text and its encoding: UTF-8, 16 or 32, with or without a mark, or else cp1252.

    chardet often takes the wrong byte order for a table of numbers in UTF-16, and
    charset-normalizer takes a short file in UTF-8 for cp1252.
    """
    from bs4 import UnicodeDammit

    decoded = UnicodeDammit(content, user_encodings=[json.detect_encoding(content), "cp1252"])
    return str(decoded.unicode_markup), str(decoded.original_encoding)
