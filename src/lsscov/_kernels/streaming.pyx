"""The Gaussian streaming integral over the line of sight."""

from libc.math cimport M_PI, ceil, fabs, sqrt

include "elementary.pxi"

cdef enum:
    BLOCK_SIZE = 64
    MAX_STEPS = 4096


cdef struct RadialTables:
    const double* values  # xi, (1 + xi) v, and the two dispersions, interleaved by r
    double inverse_step, max_position


cdef struct PairMoments:
    double density, velocity, variance


cdef inline double interpolate_table(
    const RadialTables* tables, int index, double t, int column
) noexcept nogil:
    cdef double lower = tables.values[4 * index + column]
    return lower + t * (tables.values[4 * index + 4 + column] - lower)


cdef inline PairMoments compute_pair_moments(
    const RadialTables* tables, double r_perp, double r_par, double b, double f, double fog2
) noexcept nogil:
    cdef double r = sqrt(r_perp * r_perp + r_par * r_par), cosine = r_par / r
    cdef double position = min(r * tables.inverse_step, tables.max_position)
    cdef int index = <int>position
    cdef double t = position - index, density = 1 + b * b * interpolate_table(tables, index, t, 0)
    cdef double transverse = interpolate_table(tables, index, t, 3)
    cdef double dispersion = (
        transverse + cosine * cosine * (interpolate_table(tables, index, t, 2) - transverse)
    )
    return PairMoments(
        density,
        cosine * b * f * interpolate_table(tables, index, t, 1) / density,
        max(f * f * dispersion + fog2, 1e-6),
    )


def compute_redshift_space_xi(
    const double[:, ::1] table, double step, const double[::1] s_perp, const double[::1] s_par,
    const double[::1] b_values, const double[::1] f_values, const double[::1] fog_variances,
    double[:, ::1] out,
):
    """out[m, i] = xi_s at (s_perp[i], s_par[i]) for the m-th (b, f, sigma_FOG^2).

    `table` contains the real-space inputs for b = f = 1, at r = 0, step, 2 step, ...
    """
    cdef RadialTables tables = RadialTables(&table[0, 0], 1 / step, table.shape[0] - 1.001)
    cdef double integrand[BLOCK_SIZE]
    cdef double ones[BLOCK_SIZE]
    cdef Py_ssize_t m, i
    cdef int j, block_length, start, n_steps
    cdef double b, f, fog2, x, s, y, half_range, dy, y_min, residual, total, inverse_sigma
    cdef PairMoments central, pair
    for j in range(BLOCK_SIZE):
        ones[j] = 1
    with nogil:
        for m in range(b_values.shape[0]):
            b, f, fog2 = b_values[m], f_values[m], fog_variances[m]
            for i in range(s_perp.shape[0]):
                x, s = s_perp[i], s_par[i]
                # The trapezoid rule, in steps that resolve both the Gaussian and the peak of xi.
                central = compute_pair_moments(&tables, x, s, b, f, fog2)
                half_range = 6 * sqrt(central.variance)
                pair = compute_pair_moments(&tables, x, s + half_range, b, f, fog2)
                half_range = (
                    6 * sqrt(max(pair.variance, central.variance)) + fabs(central.velocity)
                )
                dy = 0.75 * min(sqrt(central.variance), max(0.6 * x, 0.8))
                n_steps = LANES * <int>ceil(min(2 * half_range / dy, <double>MAX_STEPS) / LANES)
                dy, y_min, total = 2 * half_range / (n_steps - 1), s - half_range, 0
                start = 0
                while start < n_steps:
                    block_length = min(n_steps - start, <int>BLOCK_SIZE)
                    for j in range(block_length):
                        y = y_min + (start + j) * dy
                        pair = compute_pair_moments(&tables, x, y, b, f, fog2)
                        inverse_sigma = 1 / sqrt(pair.variance)
                        residual = (s - y - pair.velocity) * inverse_sigma
                        integrand[j] = (
                            pair.density * inverse_sigma
                            * fast_exp(-0.5 * min(residual * residual, 400.0))
                        )
                    total += dot(integrand, ones, block_length)
                    start += block_length
                out[m, i] = total * dy / sqrt(2 * M_PI) - 1
