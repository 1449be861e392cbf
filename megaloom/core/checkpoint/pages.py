"""Files a tensor's pieces in a tree of bounding boxes (an R-tree), so that a reader opens only what it needs."""

import io

from pydantic import TypeAdapter

from megaloom.core.checkpoint.contents import Contents, File, Node, Page, checksum
from megaloom.core.files import write_durably
from megaloom.core.stores.path import Place

NODES = TypeAdapter(list[Node])
_NODES_ON_A_PAGE = 32


def write_pages(contents: Contents, path: Place) -> Contents:
    """`contents`, with one page in the place of each run of neighbouring pieces."""
    text = io.BytesIO()

    def page_of(nodes: list[Node]) -> Node:
        if len(nodes) == 1:
            return nodes[0]
        line, offset = NODES.dump_json(nodes) + b"\n", text.tell()
        text.write(line)
        sides = list(zip(*(node.box for node in nodes), strict=True))
        corner = tuple(min(side.start for side in along) for along in sides)
        ends = (max(side.stop for side in along) for along in sides)
        return Page(
            corner=corner,
            shape=tuple(end - start for start, end in zip(corner, ends, strict=True)),
            elements=sum(node.elements for node in nodes),
            file=path.name,
            offset=offset,
            size=len(line),
            crc32=checksum(line),
        )

    def root_of(nodes: list[Node]) -> Node:
        while len(nodes) > 1:
            starts = range(0, len(nodes), _NODES_ON_A_PAGE)
            nodes = [page_of(nodes[start : start + _NODES_ON_A_PAGE]) for start in starts]
        return nodes[0]

    paged = Contents(files=contents.files)
    for section, entries in contents.tensors.items():
        for name, entry in entries.items():
            roots = list(map(root_of, _runs(entry.pieces)))
            paged.add(section, name, entry.model_copy(update={"pieces": roots}))
    if size := text.tell():
        write_durably(path, text.getbuffer())
        paged.files[path.name] = File(size=size, head=0, crc32=checksum(b""))
    return paged


def _runs(nodes: list[Node]) -> list[list[Node]]:
    """Cut where rows are missing. A box around distant rows would draw in the readers of all between."""
    runs: list[list[Node]] = []
    reach = 0
    for node in sorted(nodes, key=lambda node: node.corner):
        rows = node.box[0] if node.shape else slice(0, 0)
        if not runs or rows.start > reach:
            runs.append([])
        runs[-1].append(node)
        reach = max(reach, rows.stop)
    return runs
