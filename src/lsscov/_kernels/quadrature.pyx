"""Gauss-Legendre nodes for a piecewise polynomial times an oscillation, under a smooth window."""

from libc.math cimport INFINITY, M_PI, cbrt, ceil, cos, erf, fabs

import numpy as np

cdef enum:
    N_RULES = 17  # of 4, 8, 16, 24, ... 128 nodes
    MAX_ORDER = 128

cdef double abscissae[N_RULES][MAX_ORDER]
cdef double rule_weights[N_RULES][MAX_ORDER]
# The phase across half a panel that the longest rule integrates to rounding.
cdef double MAX_PHASE = 175
# A transition is an error function, truncated at 5.5 sigma on either side.
cdef double STEP_HALF_WIDTH = 5.5 / 2 ** 0.5
cdef double STEP_PHASE = 22


cdef void tabulate_rules() noexcept:
    cdef int rule, order, i, degree, _
    cdef double x, slope, value, previous_value, step
    for rule in range(N_RULES):
        order = max(4, 8 * rule)
        for i in range(order // 2):
            x = cos(M_PI * (i + 0.75) / (order + 0.5))
            for _ in range(20):
                previous_value, value = 1, x
                for degree in range(2, order + 1):
                    previous_value, value = value, (
                        (2 * degree - 1) * x * value - (degree - 1) * previous_value
                    ) * (1.0 / degree)
                slope = order * (previous_value - x * value) / (1 - x * x)
                step = value / slope
                x -= step
                if fabs(step) < 1e-15:
                    break
            abscissae[rule][i], abscissae[rule][order - 1 - i] = -x, x
            rule_weights[rule][i] = 2 / ((1 - x * x) * slope * slope)
            rule_weights[rule][order - 1 - i] = rule_weights[rule][i]


tabulate_rules()


def compute_gauss_legendre(int order):
    """Nodes and weights on [0, 1]; `order` is rounded up to a multiple of 8, at most 128."""
    cdef int rule = min((order + 7) // 8, N_RULES - 1)
    order = max(4, 8 * rule)
    nodes = np.array(<double[:order]>&abscissae[rule][0])
    return (nodes + 1) / 2, np.array(<double[:order]>&rule_weights[rule][0]) / 2


cdef class Window:
    """1 on each interval (lo, hi), decreasing smoothly to 0 over `width` on either side.

    The spans are sorted, and merged where their transitions would overlap.
    """

    cdef readonly object intervals
    cdef const double[:, ::1] spans
    cdef readonly double width

    def __init__(self, const double[:, ::1] spans, double width):
        cdef const Py_ssize_t[::1] order = np.argsort(np.asarray(spans)[:, 0])
        cdef Py_ssize_t i, n = 0
        intervals = np.empty((spans.shape[0], 2))
        cdef double[:, ::1] merged = intervals
        for i in range(order.shape[0]):
            if n and spans[order[i], 0] - merged[n - 1, 1] <= 2 * width:
                merged[n - 1, 1] = max(merged[n - 1, 1], spans[order[i], 1])
            else:
                merged[n, 0], merged[n, 1] = spans[order[i], 0], spans[order[i], 1]
                n += 1
        self.intervals = intervals[:n]
        self.spans, self.width = self.intervals, width

    def evaluate(self, const double[::1] K):
        """The window at increasing K."""
        result = np.empty(K.shape[0])
        cdef double[::1] out = result
        cdef Py_ssize_t i, interval_index = 0
        cdef Segment segment
        for i in range(K.shape[0]):
            segment = find_segment(self, &interval_index, K[i])
            out[i] = evaluate_segment(&segment, K[i])
        return result


cdef struct Segment:
    # Up to `end`, a window is constant at `level` or, if `rate` is not 0, a step around `middle`.
    double end, level, middle, rate


cdef Segment find_segment(Window window, Py_ssize_t* interval_index, double K) noexcept:
    cdef Py_ssize_t n = window.spans.shape[0]
    cdef double width = window.width
    while interval_index[0] < n and window.spans[interval_index[0], 1] + width <= K:
        interval_index[0] += 1
    if interval_index[0] == n:
        return Segment(INFINITY, 0, 0, 0)
    cdef double lo = window.spans[interval_index[0], 0], hi = window.spans[interval_index[0], 1]
    if K < lo - width:
        return Segment(lo - width, 0, 0, 0)
    if K < lo:
        return Segment(lo, 0.5, lo - width / 2, 2 * STEP_HALF_WIDTH / width)
    if K < hi:
        return Segment(hi, 1, 0, 0)
    return Segment(hi + width, 0.5, hi + width / 2, -2 * STEP_HALF_WIDTH / width)


cdef inline double evaluate_segment(const Segment* segment, double K) noexcept nogil:
    if segment.rate == 0:
        return segment.level
    return 0.5 + (0.5 / erf(STEP_HALF_WIDTH)) * erf((K - segment.middle) * segment.rate)


cdef void evaluate_chebyshev(
    const double* coefficients, Py_ssize_t size, const double* t, Py_ssize_t n, double* out
) noexcept nogil:
    """Clenshaw's recurrence, on at most MAX_ORDER points at once."""
    cdef double previous[MAX_ORDER]
    cdef double value
    cdef Py_ssize_t degree, i
    for i in range(n):
        out[i] = previous[i] = 0
    for degree in range(size - 1, 0, -1):
        for i in range(n):
            value = 2 * t[i] * out[i] + (coefficients[degree] - previous[i])
            previous[i], out[i] = out[i], value
    for i in range(n):
        out[i] = t[i] * out[i] + (coefficients[0] - previous[i])


def compute_windowed_nodes(
    const double[::1] breaks, const double[:, ::1] coefficients, Window outer, Window inner,
    double frequency, double max_nodes,
):
    """Nodes K and weights dK F(K) (outer - inner), accurate for oscillations up to `frequency`.

    F is the Chebyshev series coefficients[i] between breaks[i] and breaks[i + 1]. Returns None
    if that takes more than `max_nodes`.
    """
    cdef double count = fill_nodes(breaks, coefficients, outer, inner, frequency, NULL, NULL)
    if count > max_nodes:
        return None
    result = np.empty((2, <Py_ssize_t>count))
    cdef double[:, ::1] out = result
    if count:
        fill_nodes(breaks, coefficients, outer, inner, frequency, &out[0, 0], &out[1, 0])
    return result[0], result[1]


cdef double fill_nodes(
    const double[::1] breaks, const double[:, ::1] coefficients, Window outer, Window inner,
    double frequency, double* K, double* weights,
) noexcept:
    cdef Py_ssize_t leaf, panel, i, outer_index = 0, inner_index = 0
    cdef int rule, order
    cdef double lo, hi, half, phase, n_panels, centre, count = 0
    cdef double t[MAX_ORDER]
    cdef Segment outer_segment, inner_segment
    for leaf in range(coefficients.shape[0]):
        hi = breaks[leaf]
        while hi < breaks[leaf + 1]:
            lo = hi
            outer_segment = find_segment(outer, &outer_index, lo)
            inner_segment = find_segment(inner, &inner_index, lo)
            hi = min(breaks[leaf + 1], outer_segment.end, inner_segment.end)
            if outer_segment.level == 0 or inner_segment.level == 1:
                continue
            n_panels = max(1.0, ceil(frequency * (hi - lo) / 2 / MAX_PHASE))
            half = (hi - lo) / 2 / n_panels
            phase = half * (
                frequency + max(fabs(outer_segment.rate), fabs(inner_segment.rate))
                * STEP_PHASE / STEP_HALF_WIDTH
            )
            if phase < 0.7 and coefficients.shape[1] <= 6:
                rule = 0
            else:
                rule = 1 + <int>((phase + 7 * cbrt(phase) + coefficients.shape[1]) / 16)
                rule = min(rule, N_RULES - 1)
            order = max(4, 8 * rule)
            count += n_panels * order
            if K == NULL:
                continue
            for panel in range(<Py_ssize_t>n_panels):
                centre = lo + (2 * panel + 1) * half
                for i in range(order):
                    K[i] = centre + half * abscissae[rule][i]
                    t[i] = 2 * (K[i] - breaks[leaf]) / (breaks[leaf + 1] - breaks[leaf]) - 1
                evaluate_chebyshev(&coefficients[leaf, 0], coefficients.shape[1], t, order, weights)
                for i in range(order):
                    weights[i] *= half * rule_weights[rule][i] * (
                        evaluate_segment(&outer_segment, K[i])
                        - evaluate_segment(&inner_segment, K[i])
                    )
                K, weights = K + order, weights + order
    return count
