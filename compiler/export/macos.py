"""Keeps the kernels out of a Mach-O library's exports, for which Zig's linker takes no list."""

import struct

_HEADER_BYTES, _SYMBOL_BYTES = 32, 16
_SYMBOL_TABLE = 2  # LC_SYMTAB
_DEFINED_EXTERNAL, _PRIVATE = 0x0F, 0x10  # N_SECT | N_EXT, and N_PEXT


def hidden(code: bytes) -> bytes:
    """The object, with each symbol that it defines private to the library."""
    result, place = bytearray(code), _HEADER_BYTES
    for _ in range(struct.unpack_from("<I", code, 16)[0]):
        command, size, symbols, count = struct.unpack_from("<4I", code, place)
        if command == _SYMBOL_TABLE:
            for kind in range(symbols + 4, symbols + count * _SYMBOL_BYTES, _SYMBOL_BYTES):
                if result[kind] == _DEFINED_EXTERNAL:
                    result[kind] |= _PRIVATE
            break
        place += size
    return bytes(result)
