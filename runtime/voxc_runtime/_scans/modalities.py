"""The kinds of scan that a channel may be, by their codes in DICOM's Modality."""

import re

# The words that people name such a channel with.
_WORDS = {
    "CT": r"(c[be]|nc|ld|hr)?ct[ap]?",
    "MR": r"mr[ia]?|t[12](w|c|ce|gd|n|f)?|flair|adc|dwi",
    "PT": r"pet|pt|suv",
    "US": r"us|ultrasound",
    "NM": r"nm|spect",
}
MODALITIES = tuple(_WORDS)


def modality_named(name: str) -> str | None:
    """The one modality that a name such as "T2 FLAIR" or "pet" speaks of. "PET/CT" speaks of two, and gives None."""
    words = re.findall("[a-z0-9]+", name.lower())
    found = [code for code, pattern in _WORDS.items() if any(re.fullmatch(pattern, word) for word in words)]
    return found[0] if len(found) == 1 else None
