/* The widest vector of doubles in this build's instruction set. */
#pragma once
#include <stdint.h>

#if defined(__AVX512F__)
#define LANES 8
#elif defined(__AVX2__)
#define LANES 4
#else
#define LANES 2
#endif

/* 8-byte alignment, so that loads from any array element are valid. */
typedef double vec __attribute__((vector_size(8 * LANES), aligned(8), may_alias));

#define splat(x) ((double)(x) - (vec){0})
#define load(p) (*(const vec *)(p))
#define store(p, v) (*(vec *)(p) = (v))
