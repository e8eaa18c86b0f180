"""Reading and writing lsstypes' HDF5: a tree whose leaves hold values over some coordinates."""

from collections.abc import Iterator, Mapping
from io import BytesIO
from typing import Any, NamedTuple

import numpy as np

from ..._typing import AnyArray, Floats, Indices
from ..._utils.validation import import_optional
from ...data.bins import Bins
from ..files import Document, open_hdf5, read_content, read_dataset
from ..schema import build_point_table
from ..table import Table, TableCovariance

RECORD_PREFIX = "lsscov_"
_MAX_DEPTH = 8
# The terms of each estimator's numerator, whose denominator is RR.
_ESTIMATORS = {
    "natural": {"DD": 1, "RR": -1},
    "landyszalay": {"DD": 1, "DR": -1, "RD": -1, "RR": 1},
}


class _Leaf(NamedTuple):
    """The flattened values of a leaf; `means` has shape (n, n_axes), `bounds` (n, n_axes, 2)."""

    group: str
    label: str
    values: Floats
    means: Floats
    bounds: Floats
    axis: str


def is_match(document: Document) -> bool:
    """Return whether the root is a branch, a leaf or a matrix with an observable."""
    root = document.handle.id
    return b"name" in root and any(
        name in root for name in (b"labels_values", b"values_names", b"observable")
    )


def read_table(document: Document) -> Table:
    """Return each leaf as a series named by its labels, such as 'ell2' or 'spectrum:ell2'."""
    file = document.handle
    has_matrix = b"observable" in file.id
    if has_matrix and b"value" in file.id:
        raise ValueError(
            f"{document.name} is an lsstypes {read_strings(file, 'name')[0]}, not a measurement. "
            "Use read_covariance for a covariance."
        )
    return _read_tree(file, "observable/" if has_matrix else "", document.name)


def read_covariance(document: Document) -> TableCovariance | None:
    """Return a covariance matrix, or that of a likelihood, with the bins of its observable."""
    file = document.handle
    group = "covariance/" if b"covariance" in file.id and b"window" in file.id else ""
    if not read_strings(file, f"{group}name")[0].startswith("covariance"):
        return None
    table = _read_tree(file, f"{group}observable/", document.name)
    matrix = read_dataset(file, f"{group}value")
    if np.iscomplexobj(matrix) and matrix.imag.any():
        raise ValueError(f"{document.name} has a complex covariance. Write that of real values.")
    attributes = file[group or "/"].attrs.items()
    record = {
        k.removeprefix(RECORD_PREFIX): str(v) for k, v in attributes if k.startswith(RECORD_PREFIX)
    }
    flat_indices = table.values.shape[1] * np.arange(len(table.values))
    return TableCovariance(matrix.real.astype(np.float64), table, flat_indices, record)


def read_strings(file: Any, name: str) -> list[str]:
    return [value.decode() for value in read_dataset(file, name).ravel().tolist()]


def _read_tree(file: Any, group: str, path: str) -> Table:
    leaves = list(read_leaves(file, group, "", path))
    width, sizes = (
        max(leaf.means.shape[1] for leaf in leaves),
        [len(leaf.values) for leaf in leaves],
    )
    bounds = np.full((sum(sizes), width, 2), np.nan)
    means = bounds[..., 0].copy()
    for leaf, stop in zip(leaves, np.cumsum(sizes), strict=True):
        block = slice(stop - len(leaf.values), stop), slice(leaf.means.shape[1])
        means[block], bounds[block] = leaf.means, leaf.bounds
    axes = np.repeat([leaf.axis for leaf in leaves], sizes)
    return build_point_table(
        path, np.repeat([leaf.label or "value" for leaf in leaves], sizes),
        np.concatenate([leaf.values for leaf in leaves]), means, bounds,
        axis=axes, unit=np.where(axes == "theta", "deg", ""),
    )  # fmt: skip


def read_leaves(file: Any, group: str, label: str, path: str) -> Iterator[_Leaf]:
    if f"{group}labels_values".encode() not in file.id:
        values = read_dataset(file, group + read_strings(file, f"{group}values_names")[0])
        if values.dtype.kind == "c":
            has_ell = f"{group}meta/ell" in file
            ell = str(read_dataset(file, f"{group}meta/ell")) if has_ell else label.split("ell")[-1]
            values = values.imag if ell.isdigit() and int(ell) % 2 else values.real
        yield _Leaf(group, label, values.ravel(), *_read_coordinates(file, group, values.size))
        return
    kinds = "-".join(read_strings(file, f"{group}labels_names")).split("-")
    children = read_strings(file, f"{group}labels_values")
    if kinds == ["count_names"]:
        yield _compute_correlation(file, group, children, path)._replace(label=label)
        return
    if group.count("/") > _MAX_DEPTH:
        raise ValueError(f"{path} has more than {_MAX_DEPTH} levels, the limit. Write a subtree.")
    for child in children:
        parts = child.split("-") if len(kinds) > 1 else [child]
        parts = [f"ell{p}" if kind == "ells" else p for kind, p in zip(kinds, parts, strict=False)]
        child_label = ":".join([label, *parts]).lstrip(":")
        yield from read_leaves(file, f"{group}{child}/", child_label, path)


def _read_coordinates(file: Any, group: str, size: int) -> tuple[Floats, Floats, str]:
    """Return the means, bounds and names of the coordinates, on the product of their axes."""
    if f"{group}coords_names".encode() not in file.id:
        return np.full((size, 1), np.nan), np.full((size, 1, 2), np.nan), ""
    axes = read_strings(file, f"{group}coords_names")
    arrays = [read_dataset(file, group + axis) for axis in axes]
    indices = np.indices(list(map(len, arrays))).reshape(len(axes), -1)
    means, bounds, names = [], [], []
    for axis, array, index in zip(axes, arrays, indices, strict=True):
        has_edges = f"{group}{axis}_edges".encode() in file.id
        edges = read_dataset(file, f"{group}{axis}_edges") if has_edges else np.nan
        means.append(array.reshape(len(array), -1)[index])
        bounds.append(np.broadcast_to(edges, (*array.shape, 2)).reshape(len(array), -1, 2)[index])
        names += (
            [axis]
            if array.ndim == 1 or "," in axis
            else [f"{axis}{i + 1}" for i in range(array.shape[1])]
        )
    return np.hstack(means), np.hstack(bounds), ",".join(names)


def _compute_correlation(file: Any, group: str, children: list[str], path: str) -> _Leaf:
    """Apply the stored estimator to the pair counts. Shifted randoms, S, replace R if present."""
    estimator = read_strings(file, f"{group}meta/estimator")[0]
    counts = {name: _read_counts(file, f"{group}{name}/") for name in children}
    if estimator not in _ESTIMATORS or None in counts.values() or "RR" not in counts:
        raise ValueError(
            f"{path} has counts {children} with the estimator {estimator!r}. lsscov evaluates "
            f"{list(_ESTIMATORS)} on binned pair counts; write the result of project() instead."
        )
    leaves = {name: leaf for name, leaf in counts.items() if leaf is not None}
    random = "S" if any("S" in name for name in children) else "R"
    terms = _ESTIMATORS[estimator].items()
    numerator = sum(sign * leaves[name.replace("R", random)].values for name, sign in terms)
    denominator = np.where(leaves["RR"].values == 0, np.nan, leaves["RR"].values)
    return leaves["RR"]._replace(group=group, values=numerator / denominator)


def _read_counts(file: Any, group: str) -> _Leaf | None:
    """Return normalised counts, summed over any jackknife regions; None for other types."""
    if f"{group}normalized_counts".encode() in file.id:
        return next(read_leaves(file, group, "", ""))
    if read_strings(file, f"{group}name")[0].replace("_", "") != "count2jackknife":
        return None
    children = read_strings(file, f"{group}labels_values")
    groups = [f"{group}{child}/" for child in children if {"ii", "ij"} & set(child.split("-"))]
    leaves = [next(read_leaves(file, one, "", "")) for one in groups]
    norms = np.array([read_dataset(file, f"{one}norm").ravel() for one in groups])
    counts = np.nan_to_num([leaf.values for leaf in leaves]) * norms
    with np.errstate(invalid="ignore", divide="ignore"):
        weighted = np.nan_to_num([leaf.means for leaf in leaves]) * counts[..., None]
        means = weighted.sum(axis=0) / counts.sum(axis=0)[:, None]
        return leaves[0]._replace(values=counts.sum(axis=0) / norms.sum(axis=0), means=means)


def encode_covariance(
    matrix: Floats, record: Mapping[str, str], bins: Bins, mean: Floats | None
) -> bytes:
    """Return a CovarianceMatrix file whose observable has a leaf for each block of `bins`."""
    blocks = bins.split_blocks()
    labels = [
        f"block{i}" if bins.labels is None else str(bins.labels[b[0]]) for i, b in enumerate(blocks)
    ]
    stems = {label.partition("(")[0].rstrip("0123456789") for label in labels}
    ells = [label.partition("(")[0].removeprefix(min(stems)) for label in labels]
    is_multipoles = len(stems) == 1 and all(map(str.isdigit, ells))
    is_multipoles &= min(stems).lower().rstrip("_") in ("ell", "p", "pk", "xi", "corr", "power")
    # lsstypes and HDF5 reserve '-' and '/' in labels.
    children = ells if is_multipoles else [n.translate(str.maketrans("-/", "..")) for n in labels]
    if len(set(children)) < len(children):
        children = [f"block{index}" for index in range(len(blocks))]
    tree: dict[str, Any] = {
        "name": "tree_base",
        "labels_names": "ells" if is_multipoles else "blocks",
        "labels_values": children,
    }
    for child, block in zip(children, blocks, strict=True):
        tree[child] = _build_leaf(
            bins, block, np.zeros(len(block)) if mean is None else mean[block]
        )
    order = np.concatenate(blocks)
    return _encode_state(matrix[np.ix_(order, order)], record, tree)


def _build_leaf(bins: Bins, block: Indices, values: Floats) -> dict[str, Any]:
    is_known = ~np.isnan(bins.coordinates[block]).all(axis=0)
    x, bounds = bins.coordinates[block][:, is_known], bins.bounds[block][:, is_known]
    if not is_known.any():
        x = np.arange(len(block), dtype=np.float64)[:, None]
    name = "" if bins.axes is None else str(bins.axes[block[0]])
    # lsstypes names the array of k1, k2 and k3 "k".
    stems = {part.rstrip("123") for part in name.split(",")}
    axis = (stems.pop() if len(stems) == 1 else name) or "x"
    shape = (len(block),) if x.shape[1] == 1 else x.shape
    leaf = {"name": "leaf_base", "values_names": ["value"], "coords_names": [axis]}
    edges = {f"{axis}_edges": bounds.reshape(*shape, 2)} if bounds.size else {}
    return (
        leaf | {"value": values, axis: x.reshape(shape)} | ({} if np.isnan(bounds).any() else edges)
    )


def encode_covariance_like(
    matrix: Floats, record: Mapping[str, str], path: str, kept: Indices
) -> bytes:
    """Return a CovarianceMatrix file whose observable is the points `kept` of another file."""
    with open_hdf5(read_content(path), path) as file:
        root = "observable/" if b"observable" in file.id else ""
        indices, start = {}, 0
        for leaf in read_leaves(file, root, "", path):
            stop = start + len(leaf.values)
            indices[leaf.group] = kept[(start <= kept) & (kept < stop)] - start, stop - start
            start = stop
        tree = _copy_tree(file, root, indices, path)
    return _encode_state(matrix, record, tree)


def _copy_tree(
    file: Any, group: str, indices: Mapping[str, tuple[Indices, int]], path: str
) -> dict[str, Any]:
    """Return the state of a group, with each leaf cut to its `indices`; empty if none remain."""
    items = file[group or "/"]
    state: dict[str, Any] = {"attrs": dict(items.attrs)}
    for name, item in items.items():
        is_dataset = hasattr(item, "dtype")
        state[name] = item[()] if is_dataset else _copy_tree(file, f"{group}{name}/", indices, path)
    kept, size = indices.get(group, (None, 0))
    if kept is not None and 0 < len(kept) < size:
        axes = read_strings(file, f"{group}coords_names") if "coords_names" in state else []
        if len(axes) != 1:
            raise ValueError(
                f"{path} has pair counts or several axes in {group or 'its root'!r}, which lsscov "
                "cannot cut. Select the bins in lsstypes, and write it again."
            )
        for name in [*read_strings(file, f"{group}values_names"), *axes, f"{axes[0]}_edges"]:
            state |= {name: state[name][kept]} if name in state else {}
    elif kept is None and "labels_values" in state:
        is_kept = np.array([bool(state[name.decode()]) for name in state["labels_values"]])
        state |= {k: state[k][is_kept] for k in ("labels_values", "labels_reprs") if k in state}
        return state if is_kept.any() else {}
    return state if kept is None or len(kept) else {}


def _encode_state(matrix: Floats, record: Mapping[str, str], tree: dict[str, Any]) -> bytes:
    h5py, image = import_optional("h5py", "writing an lsstypes file"), BytesIO()

    def write_group(group: Any, state: dict[str, Any]) -> None:
        for name, item in state.items():
            if name == "attrs":
                group.attrs.update(item)
            elif isinstance(item, dict):
                if item:
                    write_group(group.create_group(name, track_order=True), item)
            else:
                array: AnyArray = np.asarray(item)
                is_text = array.dtype.kind in "USO"
                group[name] = array.astype(h5py.string_dtype()) if is_text else array

    attributes = {RECORD_PREFIX + key: value for key, value in record.items()}
    with h5py.File(image, "w") as file:
        state = {"name": "covariance_matrix", "value": matrix, "observable": tree}
        write_group(file, state | {"attrs": attributes})
    return image.getvalue()
