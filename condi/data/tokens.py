"""Splits text into tokens."""

import re
import unicodedata

import regex

# Scripts that put no spaces between words. Line_Break=SA is Thai, Lao, Khmer, Burmese and their
# relatives. Tibetan is not here, as a sign that is no letter ends each of its syllables.
_UNSPACED = (
    r"[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{Bopomofo}\p{Yi}"
    r"\p{Line_Break=SA}\p{Javanese}\p{Balinese}]"
)
_LETTER = r"[\p{L}\p{N}_]"
_WORDS = regex.compile(
    rf"""
    [{_LETTER}--{_UNSPACED}] [[{_LETTER}--{_UNSPACED}]\p{{M}}]*  # A word, with its marks.
    | {_LETTER} \p{{M}}*  # One character of a script without spaces, with its marks.
    | \p{{Regional_Indicator}}{{2}}  # A flag.
    | [\p{{Extended_Pictographic}}--[©®]] \p{{Emoji_Modifier}}?  # An emoji, with its skin tone.
    """,
    regex.VERBOSE | regex.VERSION1,
)
# These change only how a word is drawn: joiners, soft hyphens, marks of direction, variation
# selectors, and Arabic's stretching stroke. The space of no width stays, as it parts words.
_IGNORED = regex.compile(r"[[\p{Default_Ignorable_Code_Point}\u0640]--\u200b]", regex.VERSION1)

_CJK = "\u3040-\u30ff\u3400-\u9fff"
_PLAIN_PATTERNS = {
    "words": re.compile(rf"[{_CJK}]|[^\W{_CJK}]+"),
    "spaces": re.compile(r"\S+"),
    "letters": re.compile(r"[a-z]{3,}"),
}


def split(text: str, tokens: str, any_script: bool = True) -> list[str]:
    """The tokens of a text, in lower case, by the rule that the setting `tokens` names.

    Without `any_script`, "words" ends a word at each combining mark, as runs in format 1 need.
    """
    # On ASCII the two rules for "words" agree, and the plain one is faster.
    if tokens != "words" or not any_script or text.isascii():
        return _PLAIN_PATTERNS[tokens].findall(_lower(text))
    # The lower case of Turkish İ comes out as an i with a second dot.
    words: list[str] = _WORDS.findall(_lower(_IGNORED.sub("", text)).replace("i\u0307", "i"))
    return words


def _lower(text: str) -> str:
    return unicodedata.normalize("NFKC", text).lower()
