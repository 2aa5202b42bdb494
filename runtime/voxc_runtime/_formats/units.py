"""Units of length, as headers and people spell them."""

import unicodedata

_SYMBOLS = {"m": 1e3, "dm": 100.0, "cm": 10.0, "mm": 1.0, "um": 1e-3, "μm": 1e-3, "μ": 1e-3, "nm": 1e-6, "å": 1e-7}
_PREFIXES = {"": 1e3, "deci": 100.0, "centi": 10.0, "milli": 1.0, "micro": 1e-3, "nano": 1e-6}
_MILLIMETRES = {
    **_SYMBOLS,
    **{prefix + word: size for prefix, size in _PREFIXES.items() for word in ("meter", "metre")},
    "micron": 1e-3,
    "angstrom": 1e-7,
}


def millimetres_in(unit: str) -> float | None:
    """The length of a unit such as "cm", "µm" or "Millimetres", or None for an unknown one."""
    word = unicodedata.normalize("NFKC", unit).lower().replace("\\u00b5", "μ")  # as ImageJ writes it
    word = "".join(filter(str.isalpha, word))
    return _MILLIMETRES.get(word.removesuffix("s") if len(word) > 3 else word)
