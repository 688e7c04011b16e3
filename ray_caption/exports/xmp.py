"""A caption and its keywords as an XMP sidecar, merged into whatever that file holds already.

The file itself records what we wrote, in a namespace of our own. Everything else in it is a person's.
"""

import re
from collections.abc import Sequence
from typing import Any

from lxml import etree

_NAMESPACES = {
    "rdf": "http://www.w3.org/1999/02/22-rdf-syntax-ns#",
    "dc": "http://purl.org/dc/elements/1.1/",
    "Iptc4xmpCore": "http://iptc.org/std/Iptc4xmpCore/1.0/xmlns/",
    "raycaption": "urn:ray-caption:1.0/",
}
_FIELDS = (("dc", "description"), ("Iptc4xmpCore", "AltTextAccessibility"))
_TAGS = ("dc", "subject")
_OUR_TEXT = ("raycaption", "Caption")
"""The caption that we wrote last. A field that says anything else is a person's."""
_OUR_TAGS = ("raycaption", "Keywords")
"""The tags that we added. One that a person had already is not among them."""
_LANGUAGE, _DEFAULT_LANGUAGE = "{http://www.w3.org/XML/1998/namespace}lang", "x-default"
_EMPTY = (
    f'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="{_NAMESPACES["rdf"]}">'
    '<rdf:Description rdf:about=""/></rdf:RDF></x:xmpmeta>\n'
).encode()
_NOT_IN_XML = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


def merge_xmp(existing: bytes, caption: str | None, keywords: Sequence[str], overwrite: bool) -> tuple[bytes, str]:
    """The file's new content, which is empty if nothing is left. No caption means that ours is withdrawn.

    Also what became of the caption: written, kept (a person's text), withdrawn, absent, or unreadable (the file).
    """
    try:
        content = existing.strip(b"\0") if existing.startswith(b"<?xpacket") else existing
        root = etree.fromstring(content.lstrip() or _EMPTY, etree.XMLParser(resolve_entities=False))
    except etree.XMLSyntaxError:
        return existing, "unreadable"
    rdf = next(root.iter(_tag("rdf", "RDF")), None)
    if rdf is None:
        return existing, "unreadable"
    before = _serialised(root)
    outcome = _withdraw_caption(rdf) if caption is None else _set_caption(rdf, _NOT_IN_XML.sub(" ", caption), overwrite)
    _set_keywords(rdf, [_NOT_IN_XML.sub(" ", keyword).strip() for keyword in keywords])
    after = _serialised(root)
    if after == before:
        return existing, outcome
    return b"" if after == _EMPTY else after, outcome


def has_only_our_fields(content: bytes) -> bool:
    return not merge_xmp(content, None, [], overwrite=False)[0]


def _set_caption(rdf: Any, caption: str, overwrite: bool) -> str:
    ours = _texts(rdf, _OUR_TEXT)
    texts = {field: _texts(rdf, field) for field in _FIELDS}
    free = [field for field in _FIELDS if overwrite or texts[field] <= ours | {caption.strip()}]
    due = [field for field in free if texts[field] != {caption.strip()}]
    # A field that a person has translated still has our text as its default.
    due += [field for field in _FIELDS if field not in free and _default_text(rdf, field) in ours - {caption.strip()}]
    for field in due:
        _default_item(_property(rdf, field)).text = caption
    if due:
        _property(rdf, _OUR_TEXT).text = caption
    return "written" if len(free) == len(_FIELDS) else "kept"


def _withdraw_caption(rdf: Any) -> str:
    ours = _texts(rdf, _OUR_TEXT)
    was_there = any(_texts(rdf, field) & ours for field in _FIELDS)
    for field in (*_FIELDS, _OUR_TEXT):
        _remove_texts(rdf, field, ours)
    return "withdrawn" if was_there else "absent"


def _set_keywords(rdf: Any, keywords: Sequence[str]) -> None:
    for field in (_TAGS, _OUR_TAGS):
        _remove_texts(rdf, field, _texts(rdf, _OUR_TAGS) - set(keywords))
    # A tag of ours that a person has deleted is still on our record, so it does not come back.
    known = {text.casefold() for text in _texts(rdf, _TAGS) | _texts(rdf, _OUR_TAGS)}
    for keyword in keywords:
        if keyword and keyword.casefold() not in known:
            known.add(keyword.casefold())
            for field in (_TAGS, _OUR_TAGS):
                etree.SubElement(_bag(rdf, field), _tag("rdf", "li")).text = keyword


def _serialised(root: Any) -> bytes:
    return bytes(etree.tostring(root.getroottree(), encoding="utf-8")) + b"\n"


def _tag(prefix: str, name: str) -> str:
    return f"{{{_NAMESPACES[prefix]}}}{name}"


def _texts(rdf: Any, field: tuple[str, str]) -> set[str]:
    """A property's texts: its items, or those of all its languages. XMP may hold one as an attribute or an element."""
    found, tag = [], _tag(*field)
    for description in rdf.iterfind(_tag("rdf", "Description")):
        found += [description.get(tag, ""), *(text for each in description.iterfind(tag) for text in each.itertext())]
    return {text.strip() for text in found} - {""}


def _remove_texts(rdf: Any, field: tuple[str, str], texts: set[str]) -> None:
    """The property goes too, if that leaves it empty."""
    tag = _tag(*field)
    for description in rdf.iterfind(_tag("rdf", "Description")):
        if description.get(tag, "").strip() in texts:
            del description.attrib[tag]
        for element in description.findall(tag):
            items = list(element.iter(_tag("rdf", "li"))) or [element]
            ours = [item for item in items if (item.text or "").strip() in texts]
            for node in [element] if len(ours) == len(items) else ours:
                node.getparent().remove(node)


def _property(rdf: Any, field: tuple[str, str]) -> Any:
    """Its element, which is added if need be. A value that was an attribute moves into it."""
    tag, descriptions = _tag(*field), rdf.findall(_tag("rdf", "Description"))
    attributes = [each.attrib.pop(tag) for each in descriptions if tag in each.attrib]
    element = rdf.find(f"{_tag('rdf', 'Description')}/{tag}")
    if element is not None:
        return element
    if not descriptions:
        descriptions = [etree.SubElement(rdf, _tag("rdf", "Description"), {_tag("rdf", "about"): ""})]
    element = etree.SubElement(descriptions[0], tag, nsmap={field[0]: _NAMESPACES[field[0]]})
    element.text = attributes[0] if attributes else None
    return element


def _bag(rdf: Any, field: tuple[str, str]) -> Any:
    """The list of a property's items. A lone value becomes the first."""
    element = _property(rdf, field)
    items = element.find(_tag("rdf", "*"))
    if items is None:
        items = etree.SubElement(element, _tag("rdf", "Bag"))
        if (element.text or "").strip():
            etree.SubElement(items, _tag("rdf", "li")).text, element.text = element.text, None
    return items


def _default_text(rdf: Any, field: tuple[str, str]) -> str | None:
    items = rdf.iterfind(f"{_tag('rdf', 'Description')}/{_tag(*field)}/*/{_tag('rdf', 'li')}")
    return next(((item.text or "").strip() for item in items if _is_default(item)), None)


def _is_default(item: Any) -> bool:
    return bool(item.get(_LANGUAGE, _DEFAULT_LANGUAGE) == _DEFAULT_LANGUAGE)


def _default_item(element: Any) -> Any:
    """The text for no particular language, which comes first. Those in other languages stay."""
    element.text = None
    items = element.find("*")  # An element, and not a comment
    if items is None:
        items = etree.SubElement(element, _tag("rdf", "Alt"))
    for item in filter(_is_default, items.iterfind("*")):
        return item
    items.insert(0, etree.Element(_tag("rdf", "li"), {_LANGUAGE: _DEFAULT_LANGUAGE}))
    return items[0]
