"""The sizes past which input is refused. All are far above real use."""

#: Of one module, and also of all that a module loads, counted once for each load.
SOURCE_CHARACTERS = 64 * 2**20
#: A vector of plain numbers counts as one token.
SOURCE_TOKENS = 4_000_000
#: Brackets, prefix operators, powers and suffixes inside one another.
NESTING_DEPTH = 100
#: Functions, measures, sets or records built from one another.
COMPOSITION_DEPTH = 100
#: The operations in one function or measure, with all that it calls written out.
EXPANDED_OPERATIONS = 2_000_000
ARRAY_ELEMENTS = 2**29
ARRAY_AXES = 16
#: Modules that load one another.
IMPORT_DEPTH = 32
#: The distinct loads behind one module.
LOADED_MODULES = 2_000
DATA_FILE_BYTES = 2**32
#: Of a ZIP bundle, both as it is and unpacked.
ARCHIVE_BYTES = 2**30
ARCHIVE_ENTRIES = 10_000
