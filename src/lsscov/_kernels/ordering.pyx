"""The natural order of names: mock 2 before mock 10."""

from libc cimport errno
from libc.stdlib cimport free, malloc, qsort
from libc.string cimport memcmp, memcpy, strlen

from lsscov._kernels.digits cimport is_digit

import os

cdef extern from "Python.h":
    object PyUnicode_DecodeFSDefaultAndSize(const char* text, Py_ssize_t size)

cdef extern from "dirent.h" nogil:
    ctypedef struct DIR:
        pass
    struct dirent:
        char* d_name
    DIR* opendir(const char* path)
    dirent* readdir(DIR* stream)
    int closedir(DIR* stream)

cdef enum:
    KEY_BYTES_PER_BYTE = 4

# The key is at `offset` in a buffer, and ends with the name itself.
cdef struct Entry:
    const char* key
    Py_ssize_t offset, key_size, name_size


cdef Py_ssize_t write_key(const char* name, Py_ssize_t size, char* key) noexcept nogil:
    """Write the key of a NUL-terminated name, and return its size."""
    cdef const char* p = name
    cdef Py_ssize_t length, key_size = 0
    while p < name + size:
        if not is_digit(p[0]):
            key[key_size] = p[0]
            key_size, p = key_size + 1, p + 1
            continue
        while p[0] == c"0" and is_digit(p[1]):
            p += 1
        length = 1
        while is_digit(p[length]):
            length += 1
        key[key_size], key[key_size + 1] = c"0", min(length, 255)
        memcpy(key + key_size + 2, p, length)
        key_size, p = key_size + 2 + length, p + length
    # The name itself breaks ties, such as mock 1 against mock 01.
    key[key_size] = 0
    memcpy(key + key_size + 1, name, size)
    return key_size + 1 + size


def compute_natural_key(str name):
    """Return a sort key in which each run of digits compares as a number."""
    cdef bytes encoded = name.encode("utf-8", "surrogatepass")
    cdef char* key = <char*>malloc(KEY_BYTES_PER_BYTE * len(encoded) + 1)
    if key == NULL:
        raise MemoryError
    try:
        return key[:write_key(encoded, len(encoded), key)]
    finally:
        free(key)


cdef int compare_entries(const void* first, const void* second) noexcept nogil:
    cdef const Entry* a = <const Entry*>first
    cdef const Entry* b = <const Entry*>second
    return memcmp(a.key, b.key, min(a.key_size, b.key_size)) or a.key_size - b.key_size


def list_matches(bytes directory, bytes prefix, bytes suffix):
    """Return the paths that match directory + prefix + '*' + suffix, in natural order.

    `directory` is empty or ends with a slash. Hidden files do not match.
    """
    cdef bytearray keys = bytearray(), entry_buffer = bytearray()
    cdef bytearray path = bytearray(directory + bytes(1024))
    cdef const char* head = prefix
    cdef const char* tail = suffix
    cdef const char* name
    cdef Py_ssize_t head_size = len(prefix), tail_size = len(suffix), start = len(directory)
    cdef Py_ssize_t i, size, count = 0, offset = 0
    cdef Entry* entries
    cdef dirent* item
    cdef bytes location = directory or b"."
    cdef DIR* stream = opendir(location)
    if stream == NULL:
        raise OSError(errno.errno, os.strerror(errno.errno), os.fsdecode(location))
    try:
        while True:
            errno.errno = 0
            item = readdir(stream)
            if item == NULL:
                break
            name = item.d_name
            size = strlen(name)
            if name[0] == c"." or size < head_size + tail_size:
                continue
            if memcmp(name, head, head_size) or memcmp(name + size - tail_size, tail, tail_size):
                continue
            if offset + KEY_BYTES_PER_BYTE * size >= len(keys):
                keys += bytes(len(keys) + (1 << 16))
            if (count + 1) * <Py_ssize_t>sizeof(Entry) > len(entry_buffer):
                entry_buffer += bytes(len(entry_buffer) + (1 << 16))
            entries = <Entry*><char*>entry_buffer
            entries[count] = Entry(NULL, offset, write_key(name, size, <char*>keys + offset), size)
            offset, count = offset + entries[count].key_size, count + 1
        if errno.errno:
            raise OSError(errno.errno, os.strerror(errno.errno), os.fsdecode(location))
    finally:
        closedir(stream)
    entries = <Entry*><char*>entry_buffer
    for i in range(count):
        entries[i].key = <char*>keys + entries[i].offset
    qsort(entries, count, sizeof(Entry), compare_entries)
    paths = []
    for i in range(count):
        size = entries[i].name_size
        memcpy(<char*>path + start, entries[i].key + entries[i].key_size - size, size)
        paths.append(PyUnicode_DecodeFSDefaultAndSize(path, start + size))
    return paths
