"""The sizes past which input is refused. All are far above real use."""

SOURCE_CHARACTERS = 64 * 2**20
#: Brackets, prefix operators, powers and suffixes inside one another.
NESTING_DEPTH = 100
ARRAY_ELEMENTS = 2**31
