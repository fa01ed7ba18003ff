"""Words in many scripts."""
# ruff: noqa: RUF001

import pytest

from condi import Settings
from condi.data import Samples, tokens
from condi.data.preprocessing import Text

# Each text, and its tokens with spaces between them.
SPLITS = {
    "Hindi": ("दिल, दाल। किला", "दिल दाल किला"),
    "Bengali": ("আমি বাংলা বলি।", "আমি বাংলা বলি"),
    "Tamil": ("தமிழ் மொழி!", "தமிழ் மொழி"),
    "Arabic": ("كَتَبَ، كُتُب كت\u0640\u0640اب", "كَتَبَ كُتُب كتاب"),
    "Hebrew": ("סֵפֶר\u05beסַפָּר", "סֵפֶר סַפָּר"),
    "Yoruba": ("Ọ\u0300rọ\u0300", "ọ\u0300rọ\u0300"),
    "Korean": ("\u1112\u1161\u11ab국어 말", "한국어 말"),
    "Turkish": ("İSTANBUL I\u0307zmir k\u0131r", "istanbul izmir k\u0131r"),
    "joiners": ("می\u200cروم ශ්\u200dරී co\u00adop \u200fa\u200bb", "میروم ශ්රී coop a b"),
    "emoji": ("ok👍🏽😡❤\ufe0f 🇫🇷🇯🇵 ©", "ok 👍🏽 😡 ❤ 🇫🇷 🇯🇵"),
    "Thai": ("กินข้าว๑๒ok", "กิ น ข้ า ว ๑๒ok"),
    "Lao": ("ກິນ", "ກິ ນ"),
    "Khmer": ("ភាសា។", "ភា សា"),
    "Burmese": ("မြန်မာ။", "မြ န် မာ"),
    "Tibetan": ("བོད་སྐད།", "བོད སྐད"),
    "Chinese": ("𠮷𩸽﨑a々", "𠮷 𩸽 﨑 a 々"),
    "Japanese": ("ｶﾞー、ねこ", "ガ ー ね こ"),
}


@pytest.mark.parametrize("script", SPLITS)
def test_words(script):
    text, expected = SPLITS[script]
    assert tokens.split(text, "words") == expected.split()


def test_english_is_split_as_in_format_1():
    text = "".join(f"a{chr(code)}b " for code in range(256) if code != 0xAD)
    # An accent on its own, such as U+00B4 for an apostrophe, becomes a space and a combining mark.
    text += "“It\u2019s” — ½ m² ﬁne… €5™"
    assert tokens.split(text, "words") == tokens.split(text, "words", any_script=False)


def test_only_new_runs_tell_hindi_words_apart():
    samples = Samples("x", "text", ["दिल दिल", "दाल दाल"], ["a", "b"])
    new = Text.fit(samples, Settings(max_tokens=4))
    assert new("दिल दाल")[:4].tolist() == [0, 0, 2, 3]
    assert Text(tokens="words", length=4, words=["द", "ल"])("दिल दाल").tolist() == [2, 3, 2, 3]
