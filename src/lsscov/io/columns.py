"""The role of each column of a table, from its name."""

import re
from collections.abc import Sequence
from enum import StrEnum
from functools import lru_cache
from typing import NamedTuple


class Role(StrEnum):
    """What a column contains."""

    COORDINATE = "coordinate"
    LOWER_EDGE = "lower edge"
    UPPER_EDGE = "upper edge"
    MEAN_COORDINATE = "mean coordinate"
    INDEX = "index"
    MEASUREMENT = "measurement"
    ERROR = "error"
    COUNT = "count"
    WEIGHT = "weight"
    AUXILIARY = "auxiliary"
    UNKNOWN = "unknown"


GRID_ROLES = (Role.COORDINATE, Role.LOWER_EDGE, Role.UPPER_EDGE, Role.MEAN_COORDINATE)


class ColumnInfo(NamedTuple):
    """A column's role, and the quantity and unit that its name gives.

    `quantity` is the coordinate ("k", "k1", "theta"), "variance" for an error that is squared, or
    "mock" for a column that numbers the mocks or contains one.
    """

    role: Role
    quantity: str = ""
    unit: str = ""


def _build_lookup[T](groups: dict[T, str]) -> dict[str, T]:
    return {word: value for value, words in groups.items() for word in words.split()}


_AXES = _build_lookup({
    "k": "k wavenumber kh", "s": "s", "rp": "rp rperp", "pi": "pi rpar", "mu": "mu", "x": "x",
    "r": "r sep separation scale dist distance radius rad", "theta": "theta ang angle th angular",
    "ell": "ell l multipole", "z": "z redshift", "mass": "mass m", "phi": "phi", "kperp": "kperp",
    "kpar": "kpar", "sperp": "sperp", "spar": "spar",
})  # fmt: skip
_QUALIFIERS = _build_lookup({
    Role.LOWER_EDGE: "min minimum lo low lower left start begin from inner inf",
    Role.UPPER_EDGE: "max maximum hi high upper up right end stop to outer sup",
    Role.COORDINATE: "mid middle midpoint c cen cent ctr center centre centers centres central "
    "nom nominal",
    Role.MEAN_COORDINATE: "mean avg ave av average averaged eff effective bar weighted median",
})  # fmt: skip
_ROLES = _build_lookup({
    Role.ERROR: "err errs error errors errorbar errorbars std stdev stddev stderr sd sdev sig "
    "se sem sigma sigmas rms unc uncertainty uncertainties scatter deviation dispersion var "
    "variance cov diag",
    Role.COUNT: "nmodes nmode nmod modes mod npairs npair pairs dd dr rd rr ddd ddr drr rdd rrr "
    "wnpairs ncount nbin ntri triangles ntriangles ntr nk count counts ngal nobj multiplicity",
    Role.WEIGHT: "wsum sumw weight weights wgt wt wfkp norm normalization normalisation ivar",
    Role.AUXILIARY: "shot shotnoise noise sn snr pshot psn pnoise im imag imaginary model theory "
    "fit bestfit width volume vol nbar flag mask",
    Role.INDEX: "index idx ind i j id bin ibin row no num number unnamed zbin tomo",
    Role.MEASUREMENT: "p pk pkl pl pell power spectrum xi xip xim xil corr correlation cf w wp "
    "wtheta omega cl c cell dl b bk bispectrum q zeta mono monopole dipole quad quadrupole "
    "octupole hexa hex hexadecapole wedge obs observed value values val data signal measurement "
    "y nz pz dndz dn gamma gammat gamt gt kappa deltasigma esd bandpower",
})  # fmt: skip
_ANGLE_UNITS = _build_lookup({
    "deg": "deg degree degrees", "arcmin": "arcmin arcmins arcminute arcminutes",
    "arcsec": "arcsec arcsecs arcsecond arcseconds", "rad": "rad radian radians",
})  # fmt: skip
_MOCK_WORDS = frozenset((
    "mock", "mocks", "sim", "simulation", "realisation", "realization", "real", "seed", "sample",
    "run", "phase",
))  # fmt: skip
_LOGARITHMS = frozenset(("log", "ln", "lg"))
_FILLERS = frozenset((
    "bin", "bins", "edge", "edges", "of", "the", "in", "per", "value", "values", "comoving", "h",
    "mpc", "hmpc", "mpch", "mode", "pair",
))  # fmt: skip
_SUBTRACTED = frozenset(("no", "minus", "sub", "subtracted", "without", "with", "corrected"))
_SYMBOLS = str.maketrans({
    "ξ": " xi ", "θ": " theta ", "σ": " sigma ", "Σ": " Sigma ", "Δ": " delta ", "δ": " delta ",  # noqa: RUF001
    "μ": " mu ", "π": " pi ", "γ": " gamma ", "κ": " kappa ", "ζ": " zeta ", "ω": " omega ",  # noqa: RUF001
    "±": " err ", "°": " deg ", "<": " mean ", "⟨": " mean ",
})  # fmt: skip
_WORD = re.compile(r"[A-Z]{2,}(?![a-z]{2})|[A-Z]?[a-z]+|[A-Z]|\d+")
_LATEX_FONT = r"\\(math[a-z]+|text[a-z]*|rm|it|bf|left|right|rangle|hat|tilde)(?![a-z])"


def split_words(text: str) -> list[str]:
    """Return the lower-case words and numbers of a name, with LaTeX and Greek spelled out."""
    if not text.isascii():
        import unicodedata

        text = unicodedata.normalize("NFKC", text)
    if "\\" in text:
        text = re.sub(_LATEX_FONT, " ", text).replace("langle", "mean").replace("vartheta", "theta")
    return [word.lower() for word in _WORD.findall(text.translate(_SYMBOLS))]


def split_unit(name: str) -> tuple[str, str]:
    """Return a name without its unit in brackets, and the text of that unit."""
    for start in (index for index, character in enumerate(name) if character in "([" and index):
        words = split_words(name[start:])
        is_outermost = name[start:].count(")") <= name[start:].count("(")
        is_argument = name[start] == "(" and any(c in name[start:].partition(")")[2] for c in "([")
        has_unit = "mpc" in name[start:].lower() or not _ANGLE_UNITS.keys().isdisjoint(words)
        if has_unit and is_outermost and (not is_argument or name[start - 1] == " "):
            return name[:start].rstrip(" _/"), name[start:]
    return name, ""


@lru_cache(maxsize=1024)
def normalize_name(name: str) -> str:
    """Return a key that is equal for spellings of one name, such as P0, p_0 and $P_0$ [Mpc]."""
    label = re.sub(r"\(\d+\)$", "", split_unit(name)[0]).replace("-", " minus ")
    return "".join(split_words(label.replace("+", " plus "))) or name


def _split_compound(word: str) -> list[str]:
    """Split a word such as kmin, meanlogr or xierr at a known prefix or suffix."""
    if word in _AXES or word in _ROLES or word in _QUALIFIERS or word in _FILLERS:
        return [word]
    for index in range(1, min(len(word), 20)):
        head, tail = word[:index], word[index:]
        if (head in _AXES or head == "bin") and (tail in _QUALIFIERS or tail in _ANGLE_UNITS):
            return [head, tail]
        if tail == "bin" and (head in _AXES or head in _QUALIFIERS):
            return [head, tail]
        if head == "p" and len(tail) > 3 and _ROLES.get(tail) is Role.MEASUREMENT:
            return [head, tail]
        is_prefix = head in _LOGARITHMS or head in ("mean", "avg", "min", "max", "delta", "d", "e")
        if is_prefix and ((parts := _split_compound(tail))[-1] in _AXES or tail in _ROLES):
            return [head, *parts]
        if index > 1 and _ROLES.get(tail) is Role.ERROR and len(tail) > 2:
            return [head, tail]
        if Role.ERROR in (_ROLES.get(head), _ROLES.get(tail)) and {head, tail} <= _ROLES.keys():
            return [head, tail]
    prefix = next((head for head in ("err", "xi", "pk", "corr") if word.startswith(head)), None)
    return [word] if prefix is None else [prefix, word[len(prefix) :]]


def _parse_unit(text: str, axis: str) -> str:
    words = split_words(text)
    if "mpc" not in text.lower():
        return next((_ANGLE_UNITS[word] for word in words if word in _ANGLE_UNITS), "")
    has_h = bool({"h", "hmpc", "mpch"} & set(words))
    if axis.startswith("k"):
        return "h/Mpc" if has_h else "1/Mpc"
    return "Mpc/h" if has_h else "Mpc"


@lru_cache(maxsize=1024)
def classify_name(name: str) -> ColumnInfo:
    """Return what a name says about its column, without regard to the other columns."""
    label, unit_text = split_unit(name)
    head, argument = re.match(r"(.?[^(\[]*)(.*)", label, re.DOTALL).groups()  # type: ignore[union-attr]
    tokens, arguments = split_words(head), split_words(argument)
    is_function = tokens[:1] in (["log"], ["ln"], ["mean"], ["re"], ["n"], ["sqrt"])
    if is_function or (arguments and {*arguments} - _FILLERS <= _QUALIFIERS.keys()):
        tokens += arguments
    tokens = [part for token in tokens for part in _split_compound(token)]
    words = [token for token in tokens if not token.isdigit()]
    if words[:1] == ["re"]:
        words = words[1:]
    if not words:
        return ColumnInfo(Role.UNKNOWN if name.strip(" #") else Role.INDEX)
    if "".join(words) in ("dd", "dr", "rd", "rr"):  # as in D1R2
        return ColumnInfo(Role.COUNT)
    if (info := _classify_coordinate(tokens, words, unit_text or label)) is not None:
        return info
    roles = [_ROLES.get(word) for word in words]
    # B, C, Q and y are measurements only with a short subscript, as in B_ggg.
    has_long_subscript = words[0] in "bcqy" and any(len(word) > 3 for word in words)
    is_measurement = (roles[0] is Role.MEASUREMENT and not has_long_subscript) or any(
        role is Role.MEASUREMENT and len(word) > 1 for word, role in zip(words, roles, strict=True)
    )
    # Sigma with a capital, or after Delta, may be a surface density.
    if words[:2] in (["delta", "sigma"], ["d", "sigma"]):
        roles[1], is_measurement = None, True
    elif label.lstrip("$\\").startswith(("Sigma", "Σ")) and not is_measurement:
        roles[0] = None
    if Role.ERROR in roles and words[0] not in ("inv", "inverse"):
        is_variance = {"var", "variance", "cov", "diag"} & {*words} or "^2" in label
        return ColumnInfo(Role.ERROR, "variance" if is_variance and "sqrt" not in words else "")
    if words[0] in ("d", "e", "delta") and len(words) > 1 and words[1] != "sigma":
        if words[1] in _AXES:
            return ColumnInfo(Role.AUXILIARY)
        if roles[1] is Role.MEASUREMENT:
            return ColumnInfo(Role.ERROR)
    if "".join(words) in ("nz", "nofz", "dndz"):
        return ColumnInfo(Role.MEASUREMENT)
    if Role.AUXILIARY in roles and not (
        is_measurement and ("-" in label or _SUBTRACTED & {*words})
    ):
        return ColumnInfo(Role.AUXILIARY)
    if is_measurement and (roles[0] is Role.MEASUREMENT and len(words[0]) > 1):
        return ColumnInfo(Role.WEIGHT if Role.WEIGHT in roles else Role.MEASUREMENT)
    if Role.COUNT in roles or words[0] == "n":
        return ColumnInfo(Role.COUNT)
    if Role.WEIGHT in roles or {*words} in ({"w", "fkp"}, {"w", "sum"}, {"inv", "var"}):
        return ColumnInfo(Role.WEIGHT)
    if is_measurement:
        return ColumnInfo(Role.MEASUREMENT)
    if all(
        role is Role.INDEX or word in _MOCK_WORDS for word, role in zip(words, roles, strict=True)
    ):
        return ColumnInfo(Role.INDEX, "mock" if _MOCK_WORDS & {*words} else "")
    is_index = roles[-1] is Role.INDEX and words[-1] != "bin"
    return ColumnInfo(Role.INDEX if is_index else Role.UNKNOWN)


def _classify_coordinate(tokens: list[str], words: list[str], unit_text: str) -> ColumnInfo | None:
    """Return the info of a name that has only an axis, qualifiers, fillers and a unit."""
    if words[:2] in (["r", "p"], ["r", "perp"], ["k", "perp"], ["k", "par"], ["r", "par"]):
        words = ["".join(words[:2]), *words[2:]]
    axes = [_AXES[word] for word in words if word in _AXES]
    roles = [_QUALIFIERS[word] for word in words if word in _QUALIFIERS]
    known = (_AXES, _QUALIFIERS, _FILLERS, _LOGARITHMS, _ANGLE_UNITS)
    if not all(any(word in group for group in known) for word in words):
        return None
    if not (axes or roles) or words[0] == "c" or (words == ["z", "bin"]):
        return None
    # These qualify an axis, and say nothing alone.
    if not axes and {*words} <= {"bar", "eff", "av", "ave", "to", "from", "up", "inf", "sup"}:
        return None
    is_logarithm = not _LOGARITHMS.isdisjoint(words)
    axis = axes[0] if axes else ""
    has_digit = len(tokens) > 1 and len(tokens[1]) == 1 and tokens[1].isdigit()
    quantity = f"log {axis}" if is_logarithm else axis + (tokens[1] if has_digit else "")
    role = min(roles, key=lambda role: role is Role.COORDINATE, default=Role.COORDINATE)
    unit = "" if is_logarithm or words == ["rad"] else _parse_unit(unit_text, axis)
    return ColumnInfo(role, quantity, unit)


def is_prose(names: Sequence[str]) -> bool:
    """Return whether `names` are the words of a title, which happen to match the column count."""
    infos = list(map(classify_name, names))
    roles = [info.role for info in infos]
    is_word = [name.isalpha() and len(name) > 4 and not name.endswith("pole") for name in names]
    axes = [
        name
        for name, info in zip(names, infos, strict=True)
        if info.role in GRID_ROLES
        and "=" not in name
        and (info.quantity or not name.isalpha() or "bin" in name.lower())
    ]
    if axes:
        # "Redshift space multipoles" has an axis only as a word among unknown words.
        has_symbol = not all(map(str.isalpha, names)) or any(
            len(name) < 6 or name.lower() not in _AXES for name in axes
        )
        return not has_symbol and any(
            w and r is Role.UNKNOWN for w, r in zip(is_word, roles, strict=True)
        )
    has_index = roles[0] is Role.INDEX and re.fullmatch(r"(?i)(?!no$)(unnamed.*|\D*)", names[0])
    has_common_stem = _has_common_stem(names[len(names) > 2 :]) and "=" not in names[-1]
    has_data = any(
        role is Role.MEASUREMENT and not word for role, word in zip(roles, is_word, strict=True)
    )
    return not (has_index or has_common_stem or (has_data and Role.UNKNOWN not in roles[1:]))


def classify_names(names: Sequence[str], is_integer: Sequence[bool]) -> list[ColumnInfo]:
    """Return the info of every column. `is_integer` marks those that contain only integers."""
    infos = list(map(classify_name, names))
    keys = ["".join(split_words(name.partition("(")[0])) for name in names]
    axes = {info.quantity for info in infos if info.role in GRID_ROLES}
    measured = [index for index, info in enumerate(infos) if info.role is Role.MEASUREMENT]
    for index, (info, key) in enumerate(zip(infos, keys, strict=True)):
        is_after_data = bool(measured) and index > measured[0]
        if info.role is Role.INDEX and not is_integer[index]:
            is_mock = info.quantity == "mock"
            infos[index] = info._replace(role=Role.MEASUREMENT if is_mock else Role.UNKNOWN)
        elif info.role is Role.COORDINATE and key.endswith("bin") and is_integer[index]:
            infos[index] = ColumnInfo(Role.INDEX)
        elif key == "sigma" and "pi" in axes and not is_after_data:
            infos[index] = ColumnInfo(Role.COORDINATE, "rp", _parse_unit(names[index], "rp"))
        elif key == "q" and index == 0 and not axes:
            infos[index] = ColumnInfo(Role.COORDINATE, "q")
        elif info.role in GRID_ROLES and not info.quantity:
            # A qualifier without an axis: an interval around the data, or the mean of the data.
            if info.role in (Role.LOWER_EDGE, Role.UPPER_EDGE) and is_after_data:
                infos[index] = ColumnInfo(Role.ERROR, "limit")
            elif key == "mean" and not measured and index > 0:
                infos[index] = ColumnInfo(Role.UNKNOWN)
        elif info.role is Role.MEASUREMENT:
            *base, last = split_words(names[index].partition("(")[0])
            is_limit = _QUALIFIERS.get(last) in (Role.LOWER_EDGE, Role.UPPER_EDGE)
            if is_limit and "".join(base) in keys:
                infos[index] = ColumnInfo(Role.ERROR, "limit")
            elif last.isalpha() and last not in _ROLES and base and "".join(base) in keys:
                infos[index] = ColumnInfo(Role.UNKNOWN)  # derived from another column, as P0_jk is
            elif key == "w" and "theta" not in axes and is_after_data and "(" not in names[index]:
                infos[index] = ColumnInfo(Role.UNKNOWN)  # w may be a weight
    return _resolve_unknown_columns(names, infos)


def _resolve_unknown_columns(names: Sequence[str], infos: list[ColumnInfo]) -> list[ColumnInfo]:
    """Assign x and the measurement where the names leave only one choice."""
    has_grid = any(info.role in GRID_ROLES for info in infos)
    if infos[0].role is Role.UNKNOWN and not has_grid and not _has_common_stem(names[:2]):
        infos[0] = ColumnInfo(Role.COORDINATE, "", _parse_unit(split_unit(names[0])[1], ""))
    if any(info.role is Role.MEASUREMENT for info in infos):
        return infos
    axis = next(
        (info.quantity.rstrip("123456789") for info in infos if info.role in GRID_ROLES), ""
    )
    # In order of preference: unknown names, then those that can also name a measured quantity.
    for is_candidate in (
        [info.role is Role.UNKNOWN for info in infos],
        [info.role is Role.COORDINATE and not info.quantity.startswith(axis) for info in infos],
        [info.role is Role.AUXILIARY for info in infos],
        [split_words(name)[:1] in (["n"], ["count"], ["counts"], ["number"]) for name in names],
    ):
        if candidates := [index for index, value in enumerate(is_candidate) if value]:
            role = (
                Role.MEASUREMENT
                if _has_common_stem([names[i] for i in candidates])
                else Role.UNKNOWN
            )
            return [ColumnInfo(role) if i in candidates else info for i, info in enumerate(infos)]
    return infos


def _has_common_stem(names: Sequence[str]) -> bool:
    """Return whether names differ only in their numbers, as f0, f2 and f4 do."""
    return len({tuple(w for w in split_words(name) if not w.isdigit()) for name in names}) == 1
