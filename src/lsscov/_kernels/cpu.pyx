"""Detection of the processor's SIMD instruction sets."""

cdef extern from *:
    """
    #ifdef __x86_64__
    #define HAS(feature) __builtin_cpu_supports(feature)
    #else
    #define HAS(feature) 0
    #endif
    #define HAS_AVX2 (HAS("avx2") && HAS("fma"))
    #define HAS_AVX512 (HAS("avx512f") && HAS("avx512dq") && HAS("avx512vl"))
    """
    bint HAS_AVX2, HAS_AVX512


def get_instruction_sets():
    """Return the names of the supported instruction sets, fastest last."""
    supported = {"baseline": True, "avx2": HAS_AVX2, "avx512": HAS_AVX512}
    return [name for name, is_supported in supported.items() if is_supported]
