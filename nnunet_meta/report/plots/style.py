"""The colors, size and style of all figures."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from io import BytesIO
from typing import Any

import matplotlib.style
from matplotlib.figure import Figure

# The Okabe-Ito palette, which is safe for color blindness.
BLUE, ORANGE, GREEN, RED = "#0072b2", "#e69f00", "#009e73", "#d55e00"
SKY, PINK, YELLOW = "#56b4e9", "#cc79a7", "#f0e442"
PAGE_WIDTH_INCHES = 10

_STYLE = {
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlesize": "medium",
    "legend.frameon": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "nnunet-meta",
    # A label's name may hold a dollar sign.
    "text.parse_math": False,
}


@contextmanager
def apply_plot_style() -> Iterator[None]:
    """nnU-Net's own plots change the global style."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        # The browser renders the text with its own fonts.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        yield


def create_figure(height_inches: float) -> Figure:
    return Figure(figsize=(PAGE_WIDTH_INCHES, height_inches), layout="constrained")


def get_box_style(median_color: str) -> dict[str, Any]:
    """Keywords for a box plot whose points are drawn separately."""
    return {"showfliers": False, "manage_ticks": False, "medianprops": {"color": median_color}}


def render_svg(figure: Figure) -> bytes:
    stream = BytesIO()
    figure.savefig(stream, format="svg", metadata={"Date": None})
    return stream.getvalue()
