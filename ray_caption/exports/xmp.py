"""A caption as an XMP sidecar, merged into whatever that file holds already."""

import re
from typing import Any

from lxml import etree

_NAMESPACES = {
    "rdf": "http://www.w3.org/1999/02/22-rdf-syntax-ns#",
    "dc": "http://purl.org/dc/elements/1.1/",
    "Iptc4xmpCore": "http://iptc.org/std/Iptc4xmpCore/1.0/xmlns/",
    "raycaption": "urn:ray-caption:1.0/",
}
_FIELDS = (("dc", "description"), ("Iptc4xmpCore", "AltTextAccessibility"))
_OUR_TEXT = ("raycaption", "Caption")
"""The caption that we wrote last. A field that says anything else is a person's."""
_LANGUAGE, _DEFAULT_LANGUAGE = "{http://www.w3.org/XML/1998/namespace}lang", "x-default"
_EMPTY = f"""<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="{_NAMESPACES["rdf"]}"/></x:xmpmeta>""".encode()
_NOT_IN_XML = re.compile("[\0-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


def merge_xmp(existing: bytes | None, caption: str, overwrite: bool) -> tuple[bytes | None, str]:
    """The file's new content, or None to leave it. Also what became of the caption: written, kept or unreadable."""
    try:
        content = (existing or b"").strip(b"\0") if (existing or b"").startswith(b"<?xpacket") else existing
        root = etree.fromstring((content or b"").lstrip() or _EMPTY, etree.XMLParser(resolve_entities=False))
    except etree.XMLSyntaxError:
        return None, "unreadable"
    rdf = next(root.iter(_tag("rdf", "RDF")), None)
    if rdf is None:
        return None, "unreadable"
    caption, ours = _NOT_IN_XML.sub(" ", caption), _texts(rdf, _tag(*_OUR_TEXT))
    texts = {field: _texts(rdf, _tag(*field)) for field in _FIELDS}
    free = [field for field in _FIELDS if overwrite or texts[field] <= ours | {caption.strip()}]
    due = [field for field in free if texts[field] != {caption.strip()}]
    for field in due:
        _default_item(_property(rdf, *field)).text = caption
    if due:
        _property(rdf, *_OUR_TEXT).text = caption
    merged = etree.tostring(root.getroottree(), encoding="utf-8") + b"\n" if due else None
    return merged, "written" if len(free) == len(_FIELDS) else "kept"


def _tag(prefix: str, name: str) -> str:
    return f"{{{_NAMESPACES[prefix]}}}{name}"


def _texts(rdf: Any, tag: str) -> set[str]:
    """A property's texts in all its languages. XMP may hold one as an attribute or as an element."""
    found = []
    for description in rdf.iterfind(_tag("rdf", "Description")):
        found += [description.get(tag, ""), *(text for each in description.iterfind(tag) for text in each.itertext())]
    return {text.strip() for text in found} - {""}


def _property(rdf: Any, prefix: str, name: str) -> Any:
    """Its element, which is added if need be."""
    tag, descriptions = _tag(prefix, name), rdf.findall(_tag("rdf", "Description"))
    for description in descriptions:
        description.attrib.pop(tag, None)
    element = rdf.find(f"{_tag('rdf', 'Description')}/{tag}")
    if element is not None:
        return element
    if not descriptions:
        descriptions = [etree.SubElement(rdf, _tag("rdf", "Description"), {_tag("rdf", "about"): ""})]
    return etree.SubElement(descriptions[0], tag, nsmap={prefix: _NAMESPACES[prefix]})


def _default_item(field: Any) -> Any:
    """The text for no particular language, which comes first. Those in other languages stay."""
    field.text = None
    items = field[0] if len(field) else etree.SubElement(field, _tag("rdf", "Alt"))
    for item in items:
        if item.get(_LANGUAGE, _DEFAULT_LANGUAGE) == _DEFAULT_LANGUAGE:
            return item
    items.insert(0, etree.Element(_tag("rdf", "li"), {_LANGUAGE: _DEFAULT_LANGUAGE}))
    return items[0]
