"""Cubic splines through several columns at once.

The result equals SciPy's not-a-knot CubicSpline, whose construction alone takes longer than most
of the calls that use this class.
"""

import numpy as np


cdef class Spline:
    """Interpolate the m columns of y at 2 or more increasing x; extrapolate cubically."""

    cdef const double[::1] x
    # For each interval and column: the coefficients of (x - x[interval])^0 to ^3.
    cdef double[:, :, ::1] polynomials
    cdef readonly object coefficients
    cdef double intervals_per_unit

    def __init__(self, x, y):
        self.x = np.array(x, dtype=np.float64)
        cdef const double[:, ::1] values = np.ascontiguousarray(y, dtype=np.float64)
        cdef Py_ssize_t n = values.shape[0], m = values.shape[1], i, j
        if n < 2 or n != self.x.shape[0]:
            raise ValueError("a spline needs len(x) == len(y) >= 2")
        self.intervals_per_unit = (n - 1) / (self.x[n - 1] - self.x[0])
        self.coefficients = np.empty((n - 1, 4, m))
        self.polynomials = self.coefficients
        cdef double[:, ::1] secants = np.empty((n - 1, m)), slopes = np.empty((n, m))
        cdef double inverse_step, slope_excess
        for i in range(n - 1):
            inverse_step = 1 / (self.x[i + 1] - self.x[i])
            for j in range(m):
                secants[i, j] = (values[i + 1, j] - values[i, j]) * inverse_step
        self.solve_slopes(secants, slopes)
        for i in range(n - 1):
            inverse_step = 1 / (self.x[i + 1] - self.x[i])
            for j in range(m):
                slope_excess = (slopes[i, j] + slopes[i + 1, j] - 2 * secants[i, j]) * inverse_step
                self.polynomials[i, 0, j], self.polynomials[i, 1, j] = values[i, j], slopes[i, j]
                self.polynomials[i, 2, j] = (
                    (secants[i, j] - slopes[i, j]) * inverse_step - slope_excess
                )
                self.polynomials[i, 3, j] = slope_excess * inverse_step

    cdef solve_slopes(self, double[:, ::1] secants, double[:, ::1] slopes):
        """Solve the tridiagonal system for `slopes` by the Thomas algorithm."""
        cdef Py_ssize_t n = slopes.shape[0], m = slopes.shape[1], i, j, centre
        cdef double[::1] ratios = np.empty(n)
        cdef double lower, diagonal, upper, left, right, left_weight, right_weight
        if n == 2:
            np.asarray(slopes)[:] = secants
            return
        for i in range(n):
            centre = min(max(i, 1), n - 2)
            left, right = self.x[centre] - self.x[centre - 1], self.x[centre + 1] - self.x[centre]
            if 0 < i < n - 1:
                lower, diagonal, upper = right, 2 * (left + right), left
                left_weight, right_weight = 3 * right, 3 * left
            elif n == 3:  # a parabola
                lower, diagonal, upper = i > 0, 1, i == 0
                left_weight, right_weight = 2 * (i == 0), 2 * (i > 0)
            elif i == 0:
                lower, diagonal, upper = 0, right, left + right
                left_weight = (3 * left + 2 * right) * right / upper
                right_weight = left * left / upper
            else:
                lower, diagonal, upper = left + right, left, 0
                left_weight = right * right / lower
                right_weight = (3 * right + 2 * left) * left / lower
            diagonal = 1 / (diagonal - (lower * ratios[i - 1] if i else 0))
            ratios[i] = upper * diagonal
            for j in range(m):
                slopes[i, j] = diagonal * (
                    left_weight * secants[centre - 1, j] + right_weight * secants[centre, j]
                    - (lower * slopes[i - 1, j] if i else 0)
                )
        for i in range(n - 2, -1, -1):
            for j in range(m):
                slopes[i, j] -= ratios[i] * slopes[i + 1, j]

    cdef inline Py_ssize_t find_interval(self, double point, Py_ssize_t guess) noexcept nogil:
        cdef Py_ssize_t low = 0, size = self.x.shape[0] - 1, half
        if self.x[guess] <= point < self.x[guess + 1]:
            return guess
        cdef double position = (point - self.x[0]) * self.intervals_per_unit
        guess = <Py_ssize_t>position if 0 <= position < size else 0
        if self.x[guess] <= point < self.x[guess + 1]:  # always true for evenly spaced x
            return guess
        while size > 1:
            half = size // 2
            low += half * (self.x[low + half] <= point)
            size -= half
        return low

    def __call__(self, points):
        """Evaluate at `points`; the result has shape (*points.shape, m)."""
        cdef const double[::1] flat_points = np.ravel(points)
        cdef Py_ssize_t m = self.polynomials.shape[2], interval = 0, i, j
        result = np.empty((flat_points.shape[0], m))
        cdef double[:, ::1] out = result
        cdef const double* c
        cdef double t
        with nogil:
            for i in range(flat_points.shape[0]):
                interval = self.find_interval(flat_points[i], interval)
                t, c = flat_points[i] - self.x[interval], &self.polynomials[interval, 0, 0]
                for j in range(m):
                    out[i, j] = c[j] + t * (c[m + j] + t * (c[2 * m + j] + t * c[3 * m + j]))
        return result.reshape(*np.shape(points), m)

    def integrate(self, points):
        """Integrate from x[0] to each of `points`; the result has shape (*points.shape, m)."""
        cdef const double[::1] flat_points = np.ravel(points)
        cdef Py_ssize_t n = self.polynomials.shape[0], m = self.polynomials.shape[2]
        cdef Py_ssize_t interval = 0, i, j
        result = np.empty((flat_points.shape[0], m))
        cdef double[:, ::1] out = result, cumulative = np.zeros((n + 1, m))
        with nogil:
            for i in range(n):
                for j in range(m):
                    cumulative[i + 1, j] = (
                        cumulative[i, j] + self.integrate_interval(i, j, self.x[i + 1])
                    )
            for i in range(flat_points.shape[0]):
                interval = self.find_interval(flat_points[i], interval)
                for j in range(m):
                    out[i, j] = cumulative[interval, j] + self.integrate_interval(
                        interval, j, flat_points[i]
                    )
        return result.reshape(*np.shape(points), m)

    cdef inline double integrate_interval(
        self, Py_ssize_t interval, Py_ssize_t j, double end
    ) noexcept nogil:
        cdef double t = end - self.x[interval]
        cdef double high_order = (
            self.polynomials[interval, 2, j] * (1.0 / 3) + t * self.polynomials[interval, 3, j] / 4
        )
        return t * (
            self.polynomials[interval, 0, j]
            + t * (self.polynomials[interval, 1, j] / 2 + t * high_order)
        )

    def __reduce__(self):
        return Spline, (np.array(self.x), self(np.array(self.x))), self.coefficients

    def __setstate__(self, coefficients):
        self.coefficients[...] = coefficients
