"""Which characters are safe in a member's name and on a terminal."""

import unicodedata

_CONTROL_CATEGORIES = {"Cc", "Cs", "Zl", "Zp"}  # controls, surrogates, and line and paragraph separators
# These reorder the text that follows them. Other format characters, such as joiners, are part of normal spelling.
_BIDIRECTIONAL_CONTROLS = {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"}


def is_control_character(character: str) -> bool:
    """Return whether `character` moves the cursor, starts an escape sequence, reorders text or cannot be encoded."""
    if unicodedata.category(character) in _CONTROL_CATEGORIES:
        return True
    return unicodedata.bidirectional(character) in _BIDIRECTIONAL_CONTROLS


def escape_control_characters(text: str) -> str:
    return "".join(ascii(character)[1:-1] if is_control_character(character) else character for character in text)


def is_valid_member_name(name: object) -> bool:
    """Return whether `name` is a string with a visible character and no control character."""
    if not isinstance(name, str) or any(map(is_control_character, name)):
        return False
    return any(not character.isspace() and unicodedata.category(character) != "Cf" for character in name)
