"""Finding the answer in a chat model's reply, among its thinking, its politeness and its markup.

Thinking tags and control tokens are found in any language. Preambles and refusals are known by their wording.
"""

import json
import re
from contextlib import suppress
from typing import Any

from ray_caption.text.tokens import SENTENCE_END, sentence_case


def _pattern(text: str) -> re.Pattern[str]:
    """An apostrophe in it also matches a curly one."""
    return re.compile(text.replace("'", "['\u2019]"), re.IGNORECASE)


_THINKING_TAG = r"(?:\w+:)?(?:think|thinking|thought|reasoning)"
_THINKING_START = _pattern(
    rf"<{_THINKING_TAG}>|\[THINK\]|\u25c1think\u25b7|<\|begin_of_thought\|>|<\|channel\|?>(?:analysis|thought)"
)
_THINKING_END = _pattern(
    rf"</{_THINKING_TAG}>|\[/THINK\]|\u25c1/think\u25b7|<\|end_of_thought\|>|<channel\|>|<\|channel\|>final"
)
# A chat template may open the tag itself. If the reply is then cut, only its wording shows that it is thinking.
_UNTAGGED_THINKING = _pattern(
    r"((okay|ok|alright|hmm|so|got it|first)[,.] )+(the user|let me|let's|i need|i should|we need)\b"
    r"|the user (wants|asks|asked|is asking|has asked|needs)\b|(we|i) need to (write|describe|produce|caption)\b"
    r"|\W*thinking( process)?(:|\.\.\.)"
)
_END_OF_TURN = re.compile(r"<\|(im_end|eot_id|endoftext|end_of_text|end|return)\|>|<end_of_(turn|utterance)>|<turn\|>")
_CONTROL_TOKEN = re.compile(
    r"<\|box_start\|>[\d(), ]*<\|box_end\|>|<\|im_start\|>assistant|<start_of_turn>model"
    r"|<[|\uff5c][\w\u2581]+[|\uff5c]>|</?(s|answer|caption)>|<(pad|unk|bos|eos|image|loc_?\d+)>"
)
_FENCE = re.compile(r"```(?:[\w-]*[ \t]*\n)?(.*?)(?:```|\Z)", re.DOTALL)

_ASSENT = _pattern(
    r"(sure( thing)?|certainly|of course|okay|ok|absolutely|alright|got it|no problem|(i'd be )?happy to help)"
    r"(?:[!.]+(?:\s+|\Z)|,\s+(?=here|i\b))|i(?: can|'d be (?:happy|glad) to) help(?: you)?(?: with that)?[!.]\s*"
)
_OUR_TASK = (
    r"(captions?|descriptions?|alt[- ]text|options?|suggestions?|json|summary|sentence|tags|keywords|what i see)"
)
_ANNOUNCEMENT = _pattern(
    rf"here(?:'s| is| are)\b[^\n:.\"]{{0,60}}?\b{_OUR_TASK}\b(?:[^\n:.\"]{{0,120}}:|[^\n:\"]{{0,120}}(?:\n|\Z))[*\s]*"
    r"|here (?:you go|it is)[:!.]\s*"
    r"|(?:voici|hier ist|aqu\u00ed (?:tienes|est\u00e1)|ecco)\b[^\n:.]{0,40}"
    r"(?:l\u00e9gende|descri|beschreibung|unterschrift|pie de foto|didascalia)[^\n:.]{0,60}:\s*"
)
_LABEL = _pattern(
    r"[#* ]*((short|suggested|image|photo|final) )?(caption|alt[- ]text|description|answer|assistant)"
    r"(\**:\**\s*|\**[ \t]*\n\s*)"
)
_OFFER = _pattern(
    r"(?:\n|(?<=[.!\"]) )[-*\s]*(let me know (if|which|what)|would you like|do you want me|if you('d| would) like,? i"
    r"|i hope (this|that)|hope (this|that) helps)[^\n\"]*\Z"
)
_OPTIONS = _pattern(r"\b(captions|options|suggestions)\b")
_LIST_ITEM = re.compile(r"^[ \t>]*(?:\d+[.)]|[-*\u2022]|\**Option \d+[^:\n]*:\**)[ \t]+(\S.*)", re.MULTILINE)
_ITEM_LABEL = re.compile(r"^\*\*[^*]+(:\*\*|\*\*:)\s*")
_WRAPPED = re.compile(r'"([^"]+)"|\u201c([^\u201d]+)\u201d|\*\*([^*]+)\*\*|\*([^*]+)\*|`([^`]+)`|> ([^\n]+)')
_EMPHASIS = re.compile(r"\*\*([^*]+)\*\*")

_APOLOGY = (
    r"((i'm|i am) (really |very |so )?(sorry|afraid)|sorry|i apologi[sz]e|my apologies|unfortunately)[,.!]? (but )?"
)
_UNABLE = (
    r"i( can't| cannot| can not| won't| will not| must decline to| do not| don't| couldn't"
    r"|('m| am| was) (unable|not able|not allowed|not going) to)( be able to)?( actually| directly)? "
)
_REFUSAL = _pattern(
    rf"({_APOLOGY})?(as an? (ai|(large |text-based )?language model)[^,.]*, )?{_UNABLE}"
    r"((help|assist)( you)?( with| identify|[.!]|$)|comply|fulfill?|provide|describe|caption|identify|generate|create"
    r"|process|analy[sz]e|interpret|engage|do (that|this)[.!]|share|write|have the ability"
    r"|(see|view|access|open) (an |any |the |this |your )?(image|photo|picture|attach))"
    rf"|{_APOLOGY}(i|there)\b[^.\n]*\b(image|photo|picture|request)\b"
    r"|(it (looks|seems) like )?(no (image|photo) (was|has been|is) (provided|attached|uploaded)"
    r"|you (haven't|didn't|forgot to) (provid|attach|upload))|please (provide|upload|attach) (an|the) (image|photo)"
    r"|this (request|image|content) (violates|goes against)\b"
    r"|(je suis )?d\u00e9sol\u00e9e?, (mais )?je ne peux pas|lo siento, (pero )?no puedo"
    r"|(es )?tut mir leid, (aber )?(ich kann|dabei kann ich)|mi dispiace, (ma )?non posso"
    r"|desculpe, (mas )?n\u00e3o posso|\u5f88?\u62b1\u6b49[\uff0c,]\u6211(\u65e0\u6cd5|\u4e0d\u80fd)"
)
# Hosted models put this before a true description of a person.
_DISCLAIMER = _pattern(
    rf"({_APOLOGY})?{_UNABLE}(help (with )?)?(identify|recogni[sz]|know who|tell who)[^.\n]*"
    r"(\.\s+(however, |but )?i can (describe|tell you)[^.:\n]*|, but (i can describe|here's)[^.:\n]*)[.:]\s+(?=\S)"
    r"(?!let me|would you|if you|feel free|please)"
)
_LEAD_IN = _pattern(r"(in )?(this|the) (image|photo|picture),? (we can see|i can see|there (is|are)|shows|depicts) ")
# The full stop of "St. Louis", "J. Smith" or "U.S. flag" ends no sentence.
_ABBREVIATION = re.compile(r"\b([A-Z]|St|Mt|Mrs?|Ms|Dr|No|vs)$")


def is_thinking_tag(token: str) -> bool:
    return token == "<|channel>" or bool(_THINKING_START.fullmatch(token) or _THINKING_END.fullmatch(token))


def has_thinking(reply: str) -> bool:
    return bool(_THINKING_START.search(reply) or _THINKING_END.search(reply) or _UNTAGGED_THINKING.match(reply.strip()))


def without_thinking(reply: str, was_cut: bool) -> str:
    """What follows the last thought, without control tokens. Empty if the thinking never ended."""
    *thoughts, text = _THINKING_END.split(reply)
    if was_cut and not thoughts and _UNTAGGED_THINKING.match(text.strip()):
        return ""
    if thoughts and not text.strip() and _THINKING_START.search(thoughts[0]):
        text = thoughts[0]  # The answer came first.
    text = _END_OF_TURN.split(_THINKING_START.split(text)[0])[0]
    return _CONTROL_TOKEN.sub("", text).strip()


def bare_answer(text: str) -> str:
    """Without the words and the markup around it. Of several captions to choose from, it is the first."""
    if fenced := _FENCE.search(text):
        text = fenced[1]
    earlier = None
    while text != earlier:
        earlier = text = text.strip()
        if opening := next(filter(None, (each.match(text) for each in (_ASSENT, _LABEL, _DISCLAIMER))), None):
            text = text[opening.end() :]
        elif opening := _ANNOUNCEMENT.match(text):
            text = text[len(opening[0].rstrip("* ")) :].removeprefix("**\n")
            if _OPTIONS.search(opening[0]) and (item := _LIST_ITEM.search(text)):
                text = _ITEM_LABEL.sub("", item[1])
        elif wrapped := _WRAPPED.fullmatch(text):
            text = wrapped[wrapped.lastindex or 0]
        else:
            text = _OFFER.sub("", text)
    return "" if _UNTAGGED_THINKING.match(text) else text


def is_refusal(answer: str) -> bool:
    """The model must be speaking for itself from the first word, so a sign that says "Sorry, we can't help" is none."""
    return bool(_REFUSAL.match(answer))


def looks_like_json(answer: str) -> bool:
    return bool(re.match(r'(\[\s*)?\{\s*["\']|\[\s*"', answer))


def json_object(text: str) -> dict[str, Any] | None:
    """The object that starts at the text's first brace, whatever stands around it."""
    with suppress(ValueError, RecursionError):
        return json.JSONDecoder(strict=False).raw_decode(text, text.index("{"))[0]
    return None


def whole_sentences(text: str) -> str:
    return text[: max(_sentence_ends(text), default=0)].strip()


def plain_sentence(answer: str) -> str:
    """The first sentence, without the markup or the "In this image we can see" that models put around a caption."""
    paragraphs = [each for each in re.sub(r"(?m)^#+ .*\n(?=\s*\S)", "", answer).split("\n\n") if each.strip()]
    first = " ".join(paragraphs) if paragraphs[0].rstrip().endswith(":") else paragraphs[0]
    text = without_lead_in(_EMPHASIS.sub(r"\1", " ".join((bare_answer(first) or first).split())))
    return sentence_case(text[: min(_sentence_ends(text), default=len(text))])


def without_lead_in(text: str) -> str:
    lead_in = _LEAD_IN.match(text)
    return sentence_case(text[lead_in.end() :]) if lead_in else text


def _sentence_ends(text: str) -> list[int]:
    return [end.end() for end in SENTENCE_END.finditer(text) if not _ABBREVIATION.search(text, 0, end.start())]
