"""Redshift distributions, from tables and from the files of surveys."""

import dataclasses
import os
import re
from collections.abc import Sequence

import numpy as np

from .._typing import Floats, PathLike
from .columns import GRID_ROLES, ColumnInfo, Role, split_words
from .files import read_content
from .registry import detect_format, open_document
from .reporting import report_interpretation
from .schema import are_adjacent, classify_columns, complete_limits
from .table import Column, Table

# A comment that calls the redshifts lower edges, such as "z is the left edge of each bin".
_LOWER_EDGE_COMMENT = r"(?i)\b(left|lower)\W+(\w+\W+){0,2}(edge|border|boundar)"


def read_nz(
    path: PathLike, columns: Column | Sequence[Column] | None = None, *, lower_edges: bool = False
) -> tuple[Floats, Floats]:
    """Read z and dN/dz for `Limber`.

    Parameters
    ----------
    path : path
        A table, or a SACC, 2pt FITS or Euclid PHZ file. A table gives z as bin centres, as one
        edge of each bin, or as both edges with or without the centres.
    columns : int, str or sequence of them, optional
        The columns of dN/dz, by index from 0 or by name; by default all but z, indices and errors.
        For a survey's file, the tracers; by default those that have a w(theta), or else all.
    lower_edges : bool
        Whether a single column of z contains lower edges. A name such as ``z_low`` implies it.

    Returns
    -------
    z : ndarray, shape (n,) or (n + 1,)
        The bin centres, or the edges for a histogram that is uneven, has steps or ends abruptly.
    nz : ndarray, shape (n,) or (n_redshift_bins, n)
        dN/dz in the normalisation of the file, in the order of `columns`.
    """
    name = os.fspath(path)
    requested = [] if columns is None else np.array(columns, dtype=object, ndmin=1).tolist()
    with open_document(read_content(name), name) as document:
        module = detect_format(document).import_module()
        if hasattr(module, "read_distributions"):
            curves = module.read_distributions(document, list(map(str, requested)))
            z = np.unique(np.concatenate([z for z, _ in curves])).astype(np.float64)
            nz = np.array([np.interp(z, x, y, left=0, right=0) for x, y in curves])
        else:
            z, nz = _read_table_nz(module.read_table(document), requested, lower_edges)
    z_type = "edges" if len(z) > nz.shape[1] else "centres"
    report_interpretation(
        name, lambda: f"{len(nz)} n(z), with {z_type} from {z[0]:.5g} to {z[-1]:.5g}"
    )
    return z, np.ascontiguousarray(nz[0] if len(nz) == 1 else nz)


def _read_table_nz(table: Table, requested: list[Column], is_lower: bool) -> tuple[Floats, Floats]:
    infos = _classify_nz_columns(table)
    roles = {
        role: table.values[:, column]
        for column, (role, *_) in reversed(list(enumerate(infos)))
        if role in GRID_ROLES
    }
    indices = list(map(table.index, requested))
    if indices[1:] and infos[indices[0]].role in GRID_ROLES:  # given as z and then dN/dz
        del indices[0]
    indices = indices or [i for i, info in enumerate(infos) if info.role is Role.MEASUREMENT]
    if not roles or not indices or any(infos[index].role in GRID_ROLES for index in indices):
        raise ValueError(
            f"{table.path} needs a column of z and a column of dN/dz, which is not a comoving "
            f"density. Its columns are: {_format_roles(table, infos)}. Choose dN/dz with columns=."
        )
    nz = table.values[:, indices].T
    lower, upper = roles.get(Role.LOWER_EDGE), roles.get(Role.UPPER_EDGE)
    centres = roles.get(Role.COORDINATE, roles.get(Role.MEAN_COORDINATE))
    if lower is None and upper is None:
        assert centres is not None
        if not is_lower and not (
            table.text and re.search(_LOWER_EDGE_COMMENT, table.text.layout.header)
        ):
            return centres.copy(), nz
        lower, centres = centres, None
    if lower is not None and upper is not None:
        if len(lower) > 1 and not are_adjacent(lower, upper):
            raise ValueError(
                f"the bins of z in {table.path} do not adjoin. Give z and dN/dz alone."
            )
        edges = np.append(lower, upper[-1])
    else:
        known = upper if lower is None else lower
        assert known is not None
        limits = complete_limits(known, is_lower=upper is None)
        edges = np.append(limits[:, 0], limits[-1, 1])
        if np.isnan(edges).any():
            if centres is not None:
                return centres.copy(), nz
            if upper is not None or nz[:, -1].any():
                raise ValueError(
                    f"{table.path} gives one edge of each bin of z, and the bins are irregular, "
                    "so the outermost edge is unknown. Add a column with the other edge."
                )
            edges, nz = known.copy(), nz[:, :-1]
    return (edges[1:] + edges[:-1]) / 2 if _is_smooth(np.diff(edges), nz) else edges, nz


def _classify_nz_columns(table: Table) -> list[ColumnInfo]:
    """Return the roles. Any name other than z, an index, an error or a weight is a sample's."""
    infos = classify_columns(dataclasses.replace(table, schema=None))
    seen, words = set[Role](), [split_words(name) for name in table.names or [""] * len(infos)]
    for column, (role, quantity, _) in enumerate(infos):
        is_z = role in GRID_ROLES and (role not in seen or quantity in ("z", ""))
        is_other = role in (Role.ERROR, Role.WEIGHT, Role.AUXILIARY) or "nbar" in words[column]
        # An index precedes z. Later integer columns, such as BIN1, are histograms.
        is_index = role is Role.INDEX and not (seen and any(map(str.isdigit, words[column])))
        if is_z and Role.MEASUREMENT not in seen:
            seen.add(role)
        elif is_other:
            infos[column] = ColumnInfo(Role.AUXILIARY if role is Role.MEASUREMENT else role)
        elif not is_index and not (is_z and role not in seen):
            infos[column] = ColumnInfo(Role.MEASUREMENT)
            seen |= {Role.MEASUREMENT} if seen else set()
    return infos


def _format_roles(table: Table, infos: Sequence[ColumnInfo]) -> str:
    return ", ".join(f"{table.get_label(i)} ({info.role})" for i, info in enumerate(infos[:20]))


def _is_smooth(widths: Floats, nz: Floats) -> bool:
    """Return whether a curve through the centres describes a histogram better than its steps."""
    if len(widths) < 3 or np.ptp(widths) > 0.01 * widths.min():
        return False
    peaks = np.abs(nz).max(axis=1, keepdims=True)
    has_small_ends = (np.abs(nz[:, [0, -1]]) <= 0.02 * peaks).all()
    return bool(has_small_ends and (np.abs(np.diff(nz)) <= 0.5 * peaks).all())
