"""The one tokenizer, for the vocabulary, training, validation and scoring without Java."""

import re
import unicodedata
from collections.abc import Iterable

# `\w` leaves out combining marks, without which words in Indic and other scripts fall apart.
_MARKS = "".join(chr(code) for code in range(0x300, 0x2000) if unicodedata.category(chr(code)).startswith("M"))
# Thai, Lao, Burmese, Khmer, Japanese and Chinese put no spaces between words, so each character is a token.
_UNSPACED = r"\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3005\u3041-\u30fa\u30fc-\u30ff\u3400-\u9fff\U00020000-\U0003134f"
_LETTER = rf"(?:[^\W_{_UNSPACED}]|[{_MARKS}])"
_CHARACTER = rf"(?=\w)[{_UNSPACED}][{_MARKS}]*"
_CLITIC = rf"(?:n't|'(?:s|re|ve|ll|d|m))(?!{_LETTER})"
_PIECE = rf"(?:(?!{_CLITIC}){_LETTER})+"
_TOKEN = re.compile(rf"{_CHARACTER}|{_CLITIC}|\d+(?:[.,:]\d+)+|{_PIECE}(?:(?!{_CLITIC})[-'/]{_PIECE})*")
SENTENCE_END = re.compile(r"""[.!?]["'\u201d)]?(?=\s|$)|[\u3002\uff01\uff1f]""")
_NEEDLESS_SPACE = re.compile(rf" (?:(?={_CLITIC})|(?<=[{_UNSPACED}] )(?=[{_UNSPACED}]))")
_PLAIN_SENTENCE = re.compile(r"[a-z, ]*+[. ]*")
_FRAMING = re.compile(
    r"(this is |there is |here is )?(an? )?(very )?(close[- ]?up( view| shot| photo| picture| image)?|side view|"
    r"picture|photo|photograph|image) of (?=\S)"
)


def tokenize(text: str) -> list[str]:
    """Lower-case words without punctuation, split as the Penn Treebank does: "dog 's", "t-shirt"."""
    text = unicodedata.normalize("NFC", text).lower()
    if _PLAIN_SENTENCE.fullmatch(text):  # Most captions are, and this is ten times as fast.
        return text.replace(",", " ").replace(".", " ").split()
    return _TOKEN.findall(text.replace("\u2019", "'"))


def without_framing(words: list[str]) -> list[str]:
    """A caption's tokens, less an English opening that only says that it is a picture."""
    framing = _FRAMING.match(" ".join(words))
    return words[len(framing[0].split()) :] if framing else words


def with_spaces(text: str) -> str:
    """For another tokenizer, which would take a whole Chinese sentence for one word."""
    return re.sub(_CHARACTER, r" \g<0> ", text)


def detokenize(tokens: Iterable[str]) -> str:
    return _NEEDLESS_SPACE.sub("", " ".join(tokens))


def sentence_case(caption: str) -> str:
    """With a capital and a full stop, unless it has them. A first word such as "iPhone" stays as it is."""
    if not caption:
        return caption
    first_word = caption.partition(" ")[0]
    start = caption[0].upper() if first_word == first_word.lower() else caption[0]
    return start + caption[1:] + ("" if SENTENCE_END.search(caption[-2:]) else ".")
