"""Coordinates for the drawings in HTML reports."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from types import SimpleNamespace

from bringup.results.verdicts import Evidence

WIDTH, HEIGHT = 150, 40
_GAP = 18

Point = tuple[float, float]


@dataclass(frozen=True)
class Drawing:
    width: float
    height: float
    centres: list[Point]
    lines: list[list[Point]]


def draw(evidence: Evidence) -> Drawing:
    """Lay the nodes out in layers, with parts that no edge joins side by side."""
    from grandalf.graphs import Edge, Graph, Vertex
    from grandalf.layouts import SugiyamaLayout

    vertices = [Vertex(index) for index in range(len(evidence.nodes))]
    for vertex in vertices:
        vertex.view = SimpleNamespace(w=WIDTH, h=HEIGHT, xy=(0.0, 0.0))
    edges = [Edge(vertices[a], vertices[b]) for a, b in evidence.edges]
    centres: dict[int, Point] = {}
    lines: list[list[Point]] = []
    left = 2.0
    for part in Graph(vertices, edges).C:
        routes: list[list[Point]] = []
        for edge in part.sE:
            edge.view = SimpleNamespace(setpath=routes.append)
        layout = SugiyamaLayout(part)
        layout.xspace, layout.yspace = _GAP, _GAP + 6
        layout.init_all()
        layout.draw()
        xs = [vertex.view.xy[0] for vertex in part.sV] + [x for route in routes for x, _ in route]
        dx, dy = left + WIDTH / 2 - min(xs), 2 + HEIGHT / 2 - min(vertex.view.xy[1] for vertex in part.sV)
        centres |= {vertex.data: (vertex.view.xy[0] + dx, vertex.view.xy[1] + dy) for vertex in part.sV}
        for route in routes:
            first, *middle, last = [(x + dx, y + dy) for x, y in route]
            bends = [(x, y + side * HEIGHT / 2) for x, y in middle for side in (-1, 1)]
            lines.append([(first[0], first[1] + HEIGHT / 2), *bends, (last[0], last[1] - HEIGHT / 2)])
        left = max(xs) + dx + WIDTH / 2 + _GAP
    bottom = max(y for _, y in centres.values()) + HEIGHT / 2 + 2
    return Drawing(left - _GAP + 2, bottom, [centres[index] for index in range(len(vertices))], lines)


@dataclass(frozen=True)
class Chart:
    """A curve on a logarithmic scale, with both coordinates from 0 to 1."""

    points: list[Point]
    ticks: list[tuple[float, int]]  # The height of each power of ten that is marked.


def chart(curve: Sequence[Point]) -> Chart:
    powers = [math.log10(min(max(error, 1e-9), 1e3)) for _, error in curve]
    low, high = math.floor(min(powers)), math.floor(max(powers)) + 1
    points = [(depth, (power - low) / (high - low)) for (depth, _), power in zip(curve, powers, strict=True)]
    marked = range(low, high + 1, 1 + (high - low) // 7)
    return Chart(points, [((power - low) / (high - low), power) for power in marked])
