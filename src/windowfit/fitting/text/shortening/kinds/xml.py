"""XML. It is tokenised and not parsed, so that a cut-off document works, text stays verbatim and no entity expands."""

import re
from collections.abc import Iterator

from windowfit.fitting.text.shortening.blocks import BlockTree
from windowfit.fitting.text.shortening.fragments import split_fragments
from windowfit.fitting.text.shortening.kinds.nested import add_records
from windowfit.fitting.text.shortening.kinds.prose import InlinePart
from windowfit.fitting.text.shortening.lines import LONG_LINE_CHARACTERS
from windowfit.fitting.text.shortening.structure import Part, Structure

_MAX_DEPTH = 40
_TOKEN = re.compile(
    r"""(?sx)
    (?: (?P<leaf> <(?P<name>[\w:.-]++)[^<>]*+(?<!/)> [^<]{0,800}+ </(?P=name)> | <[\w:.-][^<>]*+(?<=/)> )
      | (?P<opening> <[\w:.-][^<>]*+> )
      | (?P<closing> </[^<>]*+> )
      | <!\[CDATA\[ .*? (?:\]\]>|\Z) | <!-- .*? (?:-->|\Z) | <[^<>]*+>? | [^<]++
    ) \s*+
    """
)


def split_xml(structure: Structure, text: str) -> Part:
    texts = []
    depths = []
    for depth, token in _iter_tokens(text):
        fragments = split_fragments(token) if len(token) > LONG_LINE_CHARACTERS else [token]
        texts += fragments
        depths += [min(depth, _MAX_DEPTH)] * len(fragments)
    part = InlinePart(structure, texts)
    part.summaries += add_records(structure, part.pieces, texts, BlockTree(depths))
    return part


def _iter_tokens(text: str) -> Iterator[tuple[int, str]]:
    """Yield each tag, text or element without children, with its depth. A closing tag is inside its element."""
    depth = 0
    for token in _TOKEN.finditer(text):
        yield depth, token.group()
        if token.group("opening"):
            depth += 1
        elif token.group("closing"):
            depth = max(depth - 1, 0)
