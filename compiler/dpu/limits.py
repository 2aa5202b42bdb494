"""What the arguments of the DPU's routines can hold."""

U8 = 255
U16 = 65535
MOST_ELEMENTS = (1 << 31) - 1  # of one tensor in one call
MAX_POOL_START = -255  # Pooling2dMax gives nothing lower

# The last word of a routine's name, and its C type.
TYPES = {"int32": ("Int", "int"), "float32": ("Float", "float"), "float64": ("Double", "double")}

# A routine sums in order, so its float32 error grows with the terms: as their root where signs differ, and at worst in
# proportion. These lengths keep it under 2e-5.
LONGEST_FLOAT32_PRODUCT = 8192
LONGEST_FLOAT32_AVERAGE = 256


def concat_columns(first: int, second: int) -> int | None:
    """The longest row that divides both lengths and fits Concat2d, if the number of rows then fits too."""
    columns = next(size for size in range(min(first, second, U16), 0, -1) if first % size == second % size == 0)
    return columns if (first + second) // columns <= U16 and first + second <= MOST_ELEMENTS else None
