# J_n and the spherical j_n for integer n, by f[k-1] + f[k+1] = 2 (k + shift) / x f[k].
#
# `shift` is 0 for J_n and 1/2 for j_n. For x > n the recurrence is stable upwards from f[-1] and
# f[0]. Otherwise it runs downwards from a higher order and is normalised to them (Miller's
# algorithm, DLMF 3.6(iii)). No result depends on the other values in its block.

from libc.math cimport INFINITY, M_SQRT1_2, NAN, cos, sin

include "bessel.pxi"

cdef extern from * nogil:
    """
    typedef int64_t lane_mask __attribute__((vector_size(8 * LANES)));
    #define select_lanes(mask, a, b) \
        ((vec)(((lane_mask)(mask) & (lane_mask)(a)) | (~(lane_mask)(mask) & (lane_mask)(b))))
    #define select_if_equal(x, y, a, b) select_lanes((x) == (y), a, b)
    #define select_if_greater(x, y, a, b) select_lanes((x) > (y), a, b)
    #define MAX_REDUCIBLE 4e8   /* the limit of the vectorised reduction modulo pi */
    #define MIN_RECURRENCE 1e-9 /* below this, the leading term of the series is exact */
    #define RESCALE_FACTOR 0x1p-400
    """
    vec select_if_equal(vec x, vec y, vec if_true, vec if_false)
    vec select_if_greater(vec x, vec y, vec if_true, vec if_false)
    const double MAX_REDUCIBLE, MIN_RECURRENCE, RESCALE_FACTOR

cdef enum Kind:
    CYLINDRICAL
    SPHERICAL
    SPHERICAL_DERIVATIVE

cdef enum:
    CHAINS = 4  # vectors advanced together, to hide the latency of each step
    LARGE_ORDER = 200  # above this, a test for a shortcut costs little beside the recurrence
    RESCALE_STEPS = 8  # a step multiplies by less than 2^45, so eight cannot overflow


cdef struct Batch:
    # Values that use one direction of the recurrence.
    Py_ssize_t count
    Py_ssize_t indices[BLOCK]
    double order[BLOCK]
    double x[BLOCK]
    double high[BLOCK]  # 2 / x = high + low, so that its rounding error does not accumulate
    double low[BLOCK]
    double previous[BLOCK]  # f[-1] on input, f[order - 1] on output
    double current[BLOCK]  # f[0] on input, f[order] on output


cdef double evaluate_large_argument(Function function, double x) noexcept nogil:
    """J0 or J1 for |x| > MAX_REDUCIBLE, where the first phase correction is exact."""
    cdef double size = fabs(x), s = sin(size), c = cos(size)
    cdef double amplitude = M_SQRT1_2 * sqrt(2 / M_PI) / sqrt(size)
    if function == J1:
        return copysign(amplitude, x) * ((s - c) + 0.375 / size * (s + c))
    return amplitude * ((s + c) + 0.125 / size * (s - c))


cdef inline double evaluate_scalar(Function function, double x) noexcept nogil:
    cdef double value
    if fabs(x) < SPLIT:
        return evaluate_series(function, x)
    if fabs(x) > MAX_REDUCIBLE:
        return evaluate_large_argument(function, x)
    evaluate_asymptotic_block(function, &x, 1, 1, &value)
    return value


cdef inline void evaluate_low_order(
    Function function, const double* x, Py_ssize_t count, double* out
) noexcept nogil:
    """J0 or J1 of at most BLOCK arguments of any size."""
    cdef Py_ssize_t i, large_count = 0
    evaluate_bessel_block(function, x, 1, count, out)
    for i in range(count):
        large_count += fabs(x[i]) > MAX_REDUCIBLE
    if large_count:
        for i in range(count):
            if fabs(x[i]) > MAX_REDUCIBLE:
                out[i] = evaluate_large_argument(function, x[i])


cdef inline double truncate_mantissa(double x) noexcept nogil:
    """Keep 26 bits, so that the product of two results is exact."""
    return from_bits(bits_of(x) & 0xFFFFFFFFF8000000ULL)


cdef void initialise_batch(Kind kind, Batch* batch, Py_ssize_t count) noexcept nogil:
    """Compute 2 / x, f[-1] and f[0] for the first `count` arguments."""
    cdef Py_ssize_t i, large_count = 0
    cdef double x, inverse, high, half_periods, angle
    for i in range(count):
        x = batch.x[i]
        inverse = 1 / x
        batch.high[i] = high = truncate_mantissa(2 * inverse)
        batch.low[i] = inverse * (
            (2 - high * truncate_mantissa(x)) - high * (x - truncate_mantissa(x))
        )
    if kind == CYLINDRICAL:
        evaluate_low_order(J0, batch.x, count, batch.current)
        evaluate_low_order(J1, batch.x, count, batch.previous)
        for i in range(count):
            batch.previous[i] = -batch.previous[i]
        return
    for i in range(count):
        x = batch.x[i]
        large_count += x > MAX_REDUCIBLE
        half_periods = round_to_integer(x * (1 / M_PI))
        angle = ((x - half_periods * PI_HIGH) - half_periods * PI_MIDDLE) - half_periods * PI_LOW
        inverse = 0.5 * (batch.high[i] + batch.low[i]) * compute_parity_sign(half_periods)
        batch.previous[i] = inverse * evaluate_cosine(angle)
        batch.current[i] = inverse * evaluate_sine(angle)
    if large_count:
        for i in range(count):
            x = batch.x[i]
            if x > MAX_REDUCIBLE:
                batch.previous[i], batch.current[i] = cos(x) / x, sin(x) / x


cdef inline vec compute_coefficient(const Batch* batch, Py_ssize_t i, double order) noexcept nogil:
    """2 order / x, rounded once: the product with `high` is exact."""
    return splat(order) * load(batch.high + i) + splat(order) * load(batch.low + i)


cdef inline void recur_upwards(
    Batch* batch, Py_ssize_t start, int chain_count, bint is_uniform, double max_order, double shift
) noexcept nogil:
    """Advance `chain_count` vectors from index `start`. That and `is_uniform` are constants."""
    cdef vec previous[CHAINS]
    cdef vec current[CHAINS]
    cdef vec following, order
    cdef double k = 0
    cdef Py_ssize_t chain, i
    for chain in range(chain_count):
        previous[chain] = load(batch.previous + start + chain * LANES)
        current[chain] = load(batch.current + start + chain * LANES)
    while k < max_order:
        for chain in range(chain_count):
            i = start + chain * LANES
            following = compute_coefficient(batch, i, k + shift) * current[chain] - previous[chain]
            if is_uniform:
                previous[chain], current[chain] = current[chain], following
            else:
                order = load(batch.order + i)
                previous[chain] = select_if_greater(
                    order, splat(k), current[chain], previous[chain]
                )
                current[chain] = select_if_greater(order, splat(k), following, current[chain])
        k += 1
    for chain in range(chain_count):
        store(batch.previous + start + chain * LANES, previous[chain])
        store(batch.current + start + chain * LANES, current[chain])


cdef inline double compute_start_order(double order) noexcept nogil:
    """The order from which the downward recurrence converges to 1e-17 for every x <= order."""
    return order + round_to_integer(8 * exp_series(fast_log(order) * (1.0 / 3), 4)) + 3


cdef inline void recur_downwards(
    Batch* batch, Py_ssize_t start, int chain_count, bint is_uniform, double max_order,
    double shift, const double* start_orders,
) noexcept nogil:
    """As `recur_upwards`. Each lane is zero above its entry of `start_orders`."""
    cdef vec lower[CHAINS]  # f[k - 1], not normalised
    cdef vec upper[CHAINS]  # f[k]
    cdef vec saved_lower[CHAINS]
    cdef vec saved_upper[CHAINS]
    cdef vec following, order, factor, previous, current
    cdef double k = compute_start_order(max_order) + 1, stop
    cdef Py_ssize_t chain, i
    for chain in range(chain_count):
        saved_lower[chain] = saved_upper[chain] = upper[chain] = splat(0)
        lower[chain] = splat(1) if is_uniform else splat(0)
    k += not is_uniform
    while k > 0:
        stop = max(k - RESCALE_STEPS, max_order if k > max_order else 0)
        while k > stop:
            k -= 1
            for chain in range(chain_count):
                i = start + chain * LANES
                following = compute_coefficient(batch, i, k + shift) * lower[chain] - upper[chain]
                upper[chain], lower[chain] = lower[chain], following
                if not is_uniform:
                    lower[chain] = select_if_equal(
                        load(start_orders + i), splat(k - 1), splat(1), following
                    )
                    order = load(batch.order + i)
                    saved_lower[chain] = select_if_equal(
                        order, splat(k), following, saved_lower[chain]
                    )
                    saved_upper[chain] = select_if_equal(
                        order, splat(k), upper[chain], saved_upper[chain]
                    )
        for chain in range(chain_count):
            if is_uniform and k == max_order:
                saved_lower[chain], saved_upper[chain] = lower[chain], upper[chain]
            factor = select_if_greater(
                upper[chain] * splat(RESCALE_FACTOR), splat(1), splat(RESCALE_FACTOR), splat(1)
            )
            lower[chain] *= factor
            upper[chain] *= factor
            saved_lower[chain] *= factor
            saved_upper[chain] *= factor
    for chain in range(chain_count):
        # Normalise to the larger of f[-1] and f[0], since either can be at a zero.
        i = start + chain * LANES
        previous, current = load(batch.previous + i), load(batch.current + i)
        factor = (
            select_if_greater(previous * previous, current * current, previous, current)
            / select_if_greater(previous * previous, current * current, lower[chain], upper[chain])
        )
        store(batch.previous + i, factor * saved_lower[chain])
        store(batch.current + i, factor * saved_upper[chain])


cdef inline void recur(
    Batch* batch, Py_ssize_t start, int chain_count, bint is_upward, bint is_uniform, double shift
) noexcept nogil:
    cdef double start_orders[BLOCK]
    cdef double max_order = batch.order[start]
    cdef Py_ssize_t i
    if not is_uniform:
        for i in range(start, start + chain_count * LANES):
            max_order = max(max_order, batch.order[i])
    if is_upward and is_uniform:
        recur_upwards(batch, start, chain_count, True, max_order, shift)
    elif is_upward:
        recur_upwards(batch, start, chain_count, False, max_order, shift)
    elif is_uniform:
        recur_downwards(batch, start, chain_count, True, max_order, shift, NULL)
    else:
        for i in range(start, start + chain_count * LANES):
            start_orders[i] = compute_start_order(batch.order[i])
        recur_downwards(batch, start, chain_count, False, max_order, shift, start_orders)


cdef void evaluate_batch(Kind kind, Batch* batch, bint is_upward, double* out) noexcept nogil:
    """Write the function of each value of `batch` to its index in `out`."""
    cdef Py_ssize_t i, start = 0, count = batch.count, different_count = 0
    cdef Py_ssize_t padded_count = (count + LANES - 1) // LANES * LANES
    cdef double shift = 0 if kind == CYLINDRICAL else 0.5
    if count > LANES:
        padded_count = (count + CHAINS * LANES - 1) // (CHAINS * LANES) * (CHAINS * LANES)
    for i in range(count):
        different_count += batch.order[i] != batch.order[0]
    for i in range(count, padded_count):
        batch.order[i], batch.x[i] = batch.order[count - 1], batch.x[count - 1]
    initialise_batch(kind, batch, padded_count)
    if padded_count == LANES:
        recur(batch, 0, 1, is_upward, different_count == 0, shift)
    else:
        while start < padded_count:
            recur(batch, start, CHAINS, is_upward, different_count == 0, shift)
            start += CHAINS * LANES
    if kind == SPHERICAL_DERIVATIVE:
        for i in range(count):
            batch.current[i] = (
                batch.previous[i] - (batch.order[i] + 1) / batch.x[i] * batch.current[i]
            )
    for i in range(count):
        out[batch.indices[i]] = batch.current[i]


cdef double evaluate_limit(Kind kind, double order, double x) noexcept nogil:
    """The function for 0 <= x < MIN_RECURRENCE, infinite x and NaN, with SciPy's conventions."""
    cdef double value = 1, k = 1, shift = 0 if kind == CYLINDRICAL else 0.5
    if not x < MIN_RECURRENCE:
        return 0 if x == INFINITY and kind != CYLINDRICAL else NAN
    if kind == SPHERICAL_DERIVATIVE:
        value, k = order / 3, 2
    while k <= order and value != 0:
        value *= x / (2 * (k + shift))
        k += 1
    return value


cdef double evaluate_hankel_expansion(double order, double x) noexcept nogil:
    """J_order(x) for x >= order^2 / 2 and a large order, in constant time (DLMF 10.17.3)."""
    cdef double series[2]  # P and Q
    cdef double term = 1, s = sin(x), c = cos(x)
    cdef int k = 0, quadrant = <int>order % 4
    series[0] = series[1] = 0
    while fabs(term) > 1e-18:
        series[k % 2] += -term if k & 2 else term
        k += 1
        term *= (4 * order * order - (2 * k - 1) * (2 * k - 1)) / (8 * k) / x
    if quadrant % 2:
        s, c = -c, s
    term = (series[0] * (c + s) - series[1] * (s - c)) / sqrt(M_PI) / sqrt(x)
    return -term if quadrant & 2 else term


cdef inline bint is_underflow(double order, double x) noexcept nogil:
    """Whether the bound (e x / 2 n)^n on the function is far below the smallest subnormal."""
    return order * (1 + fast_log(x / (2 * order))) < -800


cdef void evaluate_integer_orders(
    Kind kind, const double* orders, const double* x, Py_ssize_t count, double* out
) noexcept nogil:
    """Evaluate at most BLOCK values. Orders are integers, and negative only if CYLINDRICAL."""
    cdef Batch upward, downward
    cdef double signs[BLOCK]
    cdef double order, size
    cdef Py_ssize_t i, upward_count = 0, downward_count = 0, irregular_count = 0
    cdef bint is_upward
    for i in range(count):
        order, size = fabs(orders[i]), fabs(x[i])
        signs[i] = compute_parity_sign(order + (1.0 if kind == SPHERICAL_DERIVATIVE else 0.0))
        signs[i] = signs[i] if x[i] * copysign(1, orders[i]) < 0 else 1
        irregular_count += (not size >= MIN_RECURRENCE) | (size == INFINITY) | (order > LARGE_ORDER)
    for i in range(count):
        order, size = fabs(orders[i]), fabs(x[i])
        if irregular_count:
            if not MIN_RECURRENCE <= size < INFINITY:
                out[i] = evaluate_limit(kind, order, size)
                continue
            if order > LARGE_ORDER and size < order and is_underflow(order, size):
                out[i] = 0
                continue
            if order > LARGE_ORDER and 2 * size >= order * order and kind == CYLINDRICAL:
                out[i] = evaluate_hankel_expansion(order, size)
                continue
        # Appending to both batches avoids an unpredictable branch.
        is_upward = size > order
        upward.indices[upward_count] = downward.indices[downward_count] = i
        upward.order[upward_count] = downward.order[downward_count] = order
        upward.x[upward_count] = downward.x[downward_count] = size
        upward_count += is_upward
        downward_count += 1 - is_upward
    upward.count, downward.count = upward_count, downward_count
    if upward_count:
        evaluate_batch(kind, &upward, True, out)
    if downward_count:
        evaluate_batch(kind, &downward, False, out)
    for i in range(count):
        out[i] *= signs[i]


cdef void evaluate_spherical_derivatives(
    double* orders, const double* x, Py_ssize_t count, double* out
) noexcept nogil:
    """As `evaluate_integer_orders`, using j_0' = -j_1 to avoid cancellation at small x."""
    cdef double ones[BLOCK]
    cdef double first_order[BLOCK]
    cdef Py_ssize_t i, zero_count = 0
    for i in range(count):
        zero_count += orders[i] == 0
        ones[i] = 1
    if zero_count < count:
        evaluate_integer_orders(SPHERICAL_DERIVATIVE, orders, x, count, out)
    if zero_count:
        evaluate_integer_orders(SPHERICAL, ones, x, count, first_order)
        for i in range(count):
            out[i] = -first_order[i] if orders[i] == 0 else out[i]
