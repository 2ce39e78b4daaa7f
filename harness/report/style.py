"""What every plot shares."""

from pathlib import Path

import matplotlib as mpl
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter

# Okabe and Ito's, with grey for their yellow, which is too faint on white.
COLOURS = ("#000000", "#E69F00", "#0072B2", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#999999")
MARKERS = ("o", "s", "^", "D", "v", "P", "X", "*")
LINES = ("-", "--", ":", "-.", (0, (5, 1, 1, 1, 1, 1)))


def tidy(panel: Axes) -> None:
    panel.grid(color="#e4e4e4")
    panel.set_axisbelow(True)
    panel.spines[["top", "right"]].set_visible(False)


def label_logarithmically(axis: Axis) -> None:
    """In plain numbers, and with enough of them over a short range."""
    low, high = sorted(axis.get_view_interval())
    span = high / low
    ticks = (1.0,) if span > 60 else (1.0, 3.0) if span > 8 else (1.0, 2.0, 5.0)
    axis.set_major_locator(LogLocator(subs=ticks if span > 3 else (1.0, 1.5, 2.0, 3.0, 5.0, 7.0)))
    axis.set_major_formatter("{x:g}")
    axis.set_minor_formatter(NullFormatter())


def save(figure: Figure, stem: Path) -> Path:
    """As PNG and as SVG. Returns the latter."""
    stem.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(stem.with_suffix(".png"), dpi=110)
    figure.set_layout_engine("none")  # it has just been laid out, which is the slow part
    with mpl.rc_context({"svg.fonttype": "none"}):
        figure.savefig(stem.with_suffix(".svg"), metadata={"Creator": None, "Date": None})
    return stem.with_suffix(".svg")
