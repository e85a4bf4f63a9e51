"""Drawing with matplotlib: the backtest's line charts, and the heat map of `trust`."""

import io
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from html import escape
from itertools import cycle
from typing import Any, Literal, NamedTuple

import numpy as np
from matplotlib import colormaps, style
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter
from numpy.typing import ArrayLike, NDArray
from scipy.cluster.hierarchy import leaves_list, linkage
from scipy.spatial.distance import squareform

from tempreg.process_state import share_between_threads

HEATMAP_SUFFIXES = (".png", ".svg", ".pdf")
MAX_LABELLED_SOURCES = 100
"""More names than this would overlap, so the axes then show indices."""
MAX_PLOTTED_SOURCES = 2000
"""The image is narrower than this in pixels, so larger matrices are subsampled."""
_MAX_NAME_LENGTH = 24
_REJECTED_COLOR = "#c8321e"
_RC_PARAMS = {
    "text.parse_math": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "tempreg",
    "legend.frameon": False,
    "legend.fontsize": 9,
}
"""Users' text is never parsed as a formula, and stays text in an SVG. Its ids are deterministic."""
_MAX_MARKED_POINTS = 40
_BLUE = "#0072b2"
_GREEN = "#00845f"
_GREY = "#66737e"
_LINE_STYLES: dict[str, dict[str, Any]] = {
    "vote": {"color": _BLUE},
    "certified": {"color": _BLUE, "linestyle": "--"},
    "pooled": {"color": "#b8400f"},
    "current": {"color": _GREEN},
    "constant": {"color": _GREY},
    "earliness": {"color": _GREEN, "linestyle": "--"},
    "duration": {"color": _BLUE},
    "periods": {"color": "#7a5195", "linestyle": ":"},
    "sources": {"color": _BLUE},
}


class ChartAxis(NamedTuple):
    """An axis that includes 0. With `tick_names`, its values are indices into them."""

    title: str
    unit: Literal["number", "count", "fraction"] = "number"
    tick_names: Sequence[object] = ()


class Series(NamedTuple):
    """A line, with a gap at each NaN. `style` is a key of `_LINE_STYLES`."""

    label: str
    style: str
    x: ArrayLike
    y: ArrayLike


class Marker(NamedTuple):
    """A point with a vertical error bar. Without a `label`, it is not in the legend."""

    label: str
    tooltip: str
    x: float
    y: float
    margin: float
    is_highlighted: bool


@dataclass(frozen=True)
class Chart:
    """Lines and markers on two axes."""

    x: ChartAxis
    y: ChartAxis
    series: Sequence[Series]
    markers: Sequence[Marker] = ()

    def render_svg(self) -> str:
        """Return an ``<svg>`` element for an HTML page. All its text is escaped."""
        with _use_chart_style():
            figure = Figure((5.2, 3.6), layout="constrained")
            axes = figure.subplots()
            handles = []
            for _, line_style, x, y in self.series:
                symbol = "." if np.size(x) <= _MAX_MARKED_POINTS and not self.markers else ""
                handles += axes.plot(x, y, marker=symbol, **_LINE_STYLES[line_style])
            for index, (marker, symbol) in enumerate(zip(self.markers, cycle("s^vDP"))):
                color = _BLUE if marker.is_highlighted else _GREY
                shape = "o" if marker.is_highlighted or not marker.label else symbol
                axes.errorbar(marker.x, marker.y, marker.margin, color=color, alpha=0.45)
                gid = f"marker-{index}"
                handles += axes.plot(marker.x, marker.y, shape, color=color, gid=gid)
            axes.update_datalim([(0, 0)])
            axes.grid(color="#e6eaee")
            axes.spines[["top", "right"]].set_visible(False)
            _format_axis(axes.xaxis, self.x)
            _format_axis(axes.yaxis, self.y)
            # Explicit handles, since matplotlib otherwise omits labels that start with "_".
            labels = [line.label for line in self.series] + [point.label for point in self.markers]
            entries = [entry for entry in zip(handles, labels, strict=True) if entry[1]]
            column_count = 2 if max(map(len, labels)) <= _MAX_NAME_LENGTH else 1
            figure.legend(
                *zip(*entries, strict=True), loc="outside upper center", ncols=column_count
            )
            metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
            figure.savefig(stream := io.StringIO(), format="svg", metadata=metadata)
        svg = stream.getvalue()
        for index, marker in enumerate(self.markers):
            tag = f'<g id="marker-{index}">'
            svg = svg.replace(tag, f"{tag}<title>{escape(marker.tooltip)}</title>")
        return svg[svg.index("<svg") :]


def _format_axis(axis: Axis, options: ChartAxis) -> None:
    axis.set_label_text(options.title)
    if names := options.tick_names:
        indices = np.unique(np.linspace(0, len(names) - 1, 3, dtype=int))
        axis.set_ticks(indices, [str(names[index]) for index in indices])
        return
    is_count = options.unit == "count"
    axis.set_major_locator(MaxNLocator(6, steps=[1, 2, 5], integer=is_count, min_n_ticks=1))
    if options.unit == "fraction":
        axis.set_major_formatter(PercentFormatter(xmax=1))
    elif is_count:
        axis.set_major_formatter("{x:z,.0f}")


@share_between_threads
@contextmanager
def _use_chart_style() -> Iterator[None]:
    """Apply `_RC_PARAMS`, and ignore missing glyphs: the tables have every name in full."""
    with style.context(["default", _RC_PARAMS]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")
        yield


def order_by_cluster(
    distances: NDArray[np.float64], is_trusted: NDArray[np.bool_]
) -> NDArray[np.intp]:
    """Return indices with the trusted sources first, and similar sources adjacent."""
    if len(distances) < 2:
        return np.arange(len(distances))
    order = leaves_list(linkage(squareform(np.minimum(distances, 1)), "average"))
    return np.concatenate([order[is_trusted[order]], order[~is_trusted[order]]])


def render_heatmap(
    distances: NDArray[np.float64],
    names: Sequence[str],
    is_trusted: NDArray[np.bool_],
    suffix: str,
    total_count: int,
) -> bytes:
    """Return the image of the symmetric `distances` between `names`, of `total_count` sources."""
    title = f"{is_trusted.sum()} kept, then {(~is_trusted).sum()} rejected"
    if total_count > len(names):
        title += f" (the largest, of {total_count:,} in all)"
    if (step := -(-len(names) // MAX_PLOTTED_SOURCES)) > 1:
        distances = distances[::step, ::step]
        names = names[::step]
        is_trusted = is_trusted[::step]
        title += f" (one in {step} is drawn)"
    order = order_by_cluster(distances, is_trusted)
    ordered_distances = distances[np.ix_(order, order)]
    source_count = len(order)
    trusted_count = int(is_trusted.sum())
    side_inches = max(7, 2 + 0.135 * min(source_count, MAX_LABELLED_SOURCES))
    with _use_chart_style():
        figure = Figure((side_inches + 1, side_inches), layout="compressed")
        axes = figure.subplots()
        max_distance = max(0.3, ordered_distances[np.isfinite(ordered_distances)].max())
        colors = colormaps["YlGnBu"].with_extremes(bad="#999999")
        image = axes.imshow(
            ordered_distances, cmap=colors, vmin=0, vmax=max_distance, interpolation="nearest"
        )
        colorbar_label = (
            "distance"
            if np.isfinite(ordered_distances).all()
            else "distance (grey: cannot be measured)"
        )
        figure.colorbar(image, label=colorbar_label, shrink=0.7)
        axes.set_title(title)
        if 0 < trusted_count < source_count:
            axes.axhline(trusted_count - 0.5, color=_REJECTED_COLOR, lw=1.2)
            axes.axvline(trusted_count - 0.5, color=_REJECTED_COLOR, lw=1.2)
        if source_count <= MAX_LABELLED_SOURCES:
            labels = [_shorten_name(names[index]) for index in order]
            axes.set_xticks(range(source_count), labels, rotation=90, fontsize=9)
            axes.set_yticks(range(source_count), labels, fontsize=9)
            for text in (
                *axes.get_xticklabels()[trusted_count:],
                *axes.get_yticklabels()[trusted_count:],
            ):
                text.set_color(_REJECTED_COLOR)
        figure.savefig(content := io.BytesIO(), format=suffix.removeprefix("."), dpi=120)
    return content.getvalue()


def _shorten_name(name: str) -> str:
    """Truncate the middle of a long `name`, since names often differ only at the end."""
    name = "".join(character if character.isprintable() else "?" for character in name)
    half = _MAX_NAME_LENGTH // 2
    return name if len(name) <= _MAX_NAME_LENGTH else f"{name[: half - 1]}…{name[-half:]}"
