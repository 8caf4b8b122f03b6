"""Tells by its name whether a torch function writes to its first argument."""

_AUGMENTED = frozenset(
    f"__i{name}__"
    for name in "add sub mul div truediv floordiv mod pow matmul and or xor lshift rshift".split()  # noqa: SIM905
)


def writes_in_place(name: str) -> bool:
    return name in _AUGMENTED or name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
