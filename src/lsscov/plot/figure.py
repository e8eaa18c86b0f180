"""Creation and saving of figures."""

import io
import os
from typing import Any

from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.text import Text

from .._typing import PathLike
from ..io.files import open_atomic


class _NotebookFigure(Figure):
    """A figure that Jupyter displays, even if pyplot has not registered its formatter."""

    def _repr_png_(self) -> bytes:
        buffer = io.BytesIO()
        self.savefig(buffer, format="png")
        return buffer.getvalue()


def create_figure(
    n_rows: int = 1, n_columns: int = 1, size: tuple[float, float] = (6, 4.5), **options: Any
) -> tuple[Figure, Any]:
    """Return a figure and its (n_rows, n_columns) array of axes; `size` is in inches."""
    figure = _NotebookFigure(figsize=size, layout="constrained")
    return figure, figure.subplots(n_rows, n_columns, squeeze=False, **options)


def get_figure_format(path: PathLike) -> str:
    """Return the image format that the extension of `path` specifies."""
    suffix = os.path.splitext(path)[1][1:].lower()
    if suffix not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(
            f"{os.fspath(path)}: unsupported image extension {suffix!r}; use .png, .pdf or .svg."
        )
    return suffix


def save_figure(figure: Figure, path: PathLike, *, overwrite: bool = False) -> None:
    """Write a figure to a file atomically.

    Parameters
    ----------
    figure : matplotlib.figure.Figure
        The figure to write.
    path : str or path-like
        The output file. Its extension (.png, .pdf, .svg, ...) selects the format.
    overwrite : bool, default False
        Whether to replace an existing file.
    """
    image_format = get_figure_format(path)
    with open_atomic(path, overwrite) as file:
        figure.savefig(file, format=image_format, dpi=130)


def disable_math_text(*labels: Text) -> None:
    """Draw `labels` as literal text, so that a $ in user input does not start mathtext."""
    for label in labels:
        label.set_parse_math(False)
