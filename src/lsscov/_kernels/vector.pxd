cdef extern from "vector.h" nogil:
    enum: LANES
    # Declared to Cython as a double; the C compiler applies its operators elementwise.
    ctypedef double vec
    vec splat(double x)
    vec load(const double* address)
    void store(double* address, vec value)
    void prefetch "__builtin_prefetch"(const void* address, int is_write, int locality)
