"""Bessel functions as NumPy ufuncs: strides, threads, and delegation to SciPy's inner loops."""

from libc.stdint cimport intptr_t

include "recurrence.pxi"

cdef extern from "numpy/ndarraytypes.h":
    ctypedef Py_ssize_t npy_intp
    enum:
        NPY_FLOAT, NPY_DOUBLE, NPY_CFLOAT, NPY_CDOUBLE

cdef extern from "numpy/ufuncobject.h":
    ctypedef void (*PyUFuncGenericFunction)(
        char** args, const npy_intp* dimensions, const npy_intp* steps, void* data
    ) noexcept nogil
    ctypedef struct PyUFuncObject:
        PyUFuncGenericFunction* functions
        void** data
    enum: PyUFunc_None
    int _import_umath() except -1
    int clear_floating_point_flags "PyUFunc_getfperr"() nogil
    object PyUFunc_FromFuncAndData(
        PyUFuncGenericFunction* functions, void** data, char* types, int type_count,
        int input_count, int output_count, int identity, const char* name, const char* doc, int,
    )

cdef extern from "Python.h":
    Py_ssize_t get_list_size "PyList_Size"(void* items) nogil  # reads one field

_import_umath()

cdef enum:
    MAX_RECURRENCE_ORDER = 10_000  # the cost is linear in the order, and SciPy's is constant
    MIN_THREADED_NANOSECONDS = 200_000

MAX_ORDER = MAX_RECURRENCE_ORDER

cdef enum Operation:
    ORDER_0
    ORDER_1
    INTEGER_ORDER
    SPHERICAL_VALUE
    SPHERICAL_SLOPE
    OPERATION_COUNT

cdef enum Signature:  # the loops of scipy.special.jv, in its order
    FLOAT32
    FLOAT64
    COMPLEX64
    COMPLEX128
    SIGNATURE_COUNT


cdef struct Loop:
    Operation operation
    Signature signature


cdef struct Operand:
    char* address
    Py_ssize_t stride


cdef struct Call:
    Loop* loop
    Operand order, x, out


cdef Loop loops[<int>OPERATION_COUNT][<int>SIGNATURE_COUNT]
cdef void* loop_addresses[<int>OPERATION_COUNT][<int>SIGNATURE_COUNT]
cdef PyUFuncGenericFunction unary_functions[2]
cdef PyUFuncGenericFunction binary_functions[<int>SIGNATURE_COUNT]
cdef char[4] unary_types = [NPY_FLOAT, NPY_FLOAT, NPY_DOUBLE, NPY_DOUBLE]
cdef char[12] binary_types = [
    NPY_FLOAT, NPY_FLOAT, NPY_FLOAT, NPY_DOUBLE, NPY_DOUBLE, NPY_DOUBLE,
    NPY_FLOAT, NPY_CFLOAT, NPY_CFLOAT, NPY_DOUBLE, NPY_CDOUBLE, NPY_CDOUBLE,
]
cdef PyUFuncGenericFunction scipy_functions[<int>SIGNATURE_COUNT]
cdef void* scipy_data[<int>SIGNATURE_COUNT]
cdef object get_scipy_jv, run_in_threads
cdef list fallback_listeners


cdef int load_scipy_loops(bint is_complex) except -1 with gil:
    scipy_jv = get_scipy_jv(is_complex)
    cdef PyUFuncObject* ufunc = <PyUFuncObject*>scipy_jv
    for signature, name in enumerate(["ff->f", "dd->d", "fF->F", "dD->D"]):
        index = scipy_jv.types.index(name)
        scipy_data[signature] = ufunc.data[index]
        scipy_functions[signature] = ufunc.functions[index]
    return 0


cdef int call_scipy(
    Signature signature, char** args, const npy_intp* dimensions, const npy_intp* steps
) except -1 nogil:
    if scipy_functions[<int>signature] == NULL or get_list_size(<void*>fallback_listeners):
        load_scipy_loops(signature == COMPLEX64 or signature == COMPLEX128)
    scipy_functions[<int>signature](args, dimensions, steps, scipy_data[<int>signature])
    return 0


cdef inline double read_value(Signature signature, const char* address) noexcept nogil:
    return (<const float*>address)[0] if signature == FLOAT32 else (<const double*>address)[0]


cdef inline void write_value(Signature signature, char* address, double value) noexcept nogil:
    if signature == FLOAT32:
        (<float*>address)[0] = <float>value
    else:
        (<double*>address)[0] = value


cdef inline void read_block(
    Signature signature, Operand operand, Py_ssize_t start, Py_ssize_t count, double* values
) noexcept nogil:
    cdef const char* address = operand.address + start * operand.stride
    cdef Py_ssize_t i
    if signature == FLOAT64 and operand.stride == 8:
        for i in range(count):
            values[i] = (<const double*>address)[i]
    elif signature == FLOAT32 and operand.stride == 4:
        for i in range(count):
            values[i] = (<const float*>address)[i]
    elif operand.stride == 0:
        for i in range(count):
            values[i] = read_value(signature, address)
    else:
        for i in range(count):
            values[i] = read_value(signature, address + i * operand.stride)


cdef inline void write_block(
    Signature signature, Operand operand, Py_ssize_t start, Py_ssize_t count, const double* values
) noexcept nogil:
    cdef char* address = operand.address + start * operand.stride
    cdef Py_ssize_t i
    if signature == FLOAT64 and operand.stride == 8:
        for i in range(count):
            (<double*>address)[i] = values[i]
    elif signature == FLOAT32 and operand.stride == 4:
        for i in range(count):
            (<float*>address)[i] = <float>values[i]
    else:
        for i in range(count):
            write_value(signature, address + i * operand.stride, values[i])


cdef inline bint is_supported_order(double order) noexcept nogil:
    return (fabs(order) <= MAX_RECURRENCE_ORDER) & (round_to_integer(order) == order)


cdef int evaluate_any_orders(
    double* orders, double* x, Py_ssize_t count, double* out
) except -1 nogil:
    """J_v for a block: supported orders by recurrence, and the others by SciPy."""
    cdef double compact[3][BLOCK]
    cdef Py_ssize_t indices[BLOCK]
    cdef char* args[3]
    cdef npy_intp steps[3]
    cdef npy_intp i, supported_count = 0, other_count = 0
    for i in range(count):
        supported_count += is_supported_order(orders[i])
    if supported_count == count:
        evaluate_integer_orders(CYLINDRICAL, orders, x, count, out)
        return 0
    for i in range(count):
        if not is_supported_order(orders[i]):
            indices[other_count] = i
            compact[0][other_count], compact[1][other_count] = orders[i], x[i]
            orders[i] = x[i] = 0
            other_count += 1
    if supported_count:
        evaluate_integer_orders(CYLINDRICAL, orders, x, count, out)
    for i in range(3):
        args[i], steps[i] = <char*>compact[i], 8
    clear_floating_point_flags()
    call_scipy(FLOAT64, args, &other_count, steps)
    for i in range(other_count):
        out[indices[i]] = compact[2][i]
    return 0


cdef int evaluate_range(const Call* call, Py_ssize_t start, Py_ssize_t stop) except -1 nogil:
    cdef double orders[BLOCK]
    cdef double x_buffer[BLOCK]
    cdef double value_buffer[BLOCK]
    cdef double* x = x_buffer
    cdef double* values = value_buffer
    cdef Operation operation = call.loop.operation
    cdef Signature signature = call.loop.signature
    cdef Py_ssize_t count
    cdef bint is_direct = (
        (operation == ORDER_0 or operation == ORDER_1) and signature == FLOAT64
        and call.x.stride == call.out.stride == 8 and call.x.address != call.out.address
    )
    while start < stop:
        count = min(stop - start, <Py_ssize_t>BLOCK)
        if is_direct:
            x, values = <double*>call.x.address + start, <double*>call.out.address + start
        else:
            read_block(signature, call.x, start, count, x)
        if operation == ORDER_0:
            evaluate_low_order(J0, x, count, values)
        elif operation == ORDER_1:
            evaluate_low_order(J1, x, count, values)
        else:
            read_block(signature, call.order, start, count, orders)
            if operation == INTEGER_ORDER:
                evaluate_any_orders(orders, x, count, values)
            elif operation == SPHERICAL_VALUE:
                evaluate_integer_orders(SPHERICAL, orders, x, count, values)
            else:
                evaluate_spherical_derivatives(orders, x, count, values)
        if not is_direct:
            write_block(signature, call.out, start, count, values)
        start += count
    return 0


def evaluate_slice(intptr_t call_address, indices):
    """Evaluate the slice `indices` of the call that was passed to `run_in_threads`."""
    cdef Py_ssize_t start = indices.start, stop = indices.stop
    with nogil:
        evaluate_range(<const Call*>call_address, start, stop)


cdef inline bint has_dependency(Operand source, Operand out, Py_ssize_t count) noexcept nogil:
    """Whether an output can overwrite the input of another element, as in `reduce`."""
    cdef Py_ssize_t source_extent = source.stride * (count - 1), extent = out.stride * (count - 1)
    if source.address == out.address and source.stride == out.stride:
        return out.stride == 0
    return (
        source.address + min(source_extent, 0) <= out.address + max(extent, 0)
        and out.address + min(extent, 0) <= source.address + max(source_extent, 0)
    )


cdef int evaluate_call(const Call* call, Py_ssize_t count, double nanoseconds) except -1 nogil:
    """Evaluate `count` elements, each of which takes about `nanoseconds`."""
    cdef Py_ssize_t i
    if has_dependency(call.x, call.out, count) or has_dependency(call.order, call.out, count):
        for i in range(count):
            evaluate_range(call, i, i + 1)
    elif count * nanoseconds < MIN_THREADED_NANOSECONDS:
        evaluate_range(call, 0, count)
    else:
        with gil:
            run_in_threads(<intptr_t>call, count, count * nanoseconds * 1e-3)
    clear_floating_point_flags()  # set by lanes whose results are discarded
    return 0


# NumPy ignores the return value of a loop, and checks for an exception after it.
cdef int run_unary_loop(
    char** args, const npy_intp* dimensions, const npy_intp* steps, Loop* loop
) except -1 nogil:
    cdef Call call
    cdef double x
    if dimensions[0] == 1:
        x = read_value(loop.signature, args[0])
        write_value(
            loop.signature, args[1],
            evaluate_scalar(J0, x) if loop.operation == ORDER_0 else evaluate_scalar(J1, x),
        )
        if not 1e-30 < fabs(x) < MAX_REDUCIBLE:
            clear_floating_point_flags()
        return 0
    call.loop, call.out = loop, Operand(args[1], steps[1])
    call.order = call.x = Operand(args[0], steps[0])
    return evaluate_call(&call, dimensions[0], 1.5)


cdef int run_binary_loop(
    char** args, const npy_intp* dimensions, const npy_intp* steps, Loop* loop
) except -1 nogil:
    cdef Call call
    cdef Py_ssize_t i
    cdef double order
    if loop.signature == FLOAT32 or loop.signature == FLOAT64:
        for i in range(dimensions[0] if steps[0] else min(dimensions[0], 1)):
            order = read_value(loop.signature, args[0] + i * steps[0])
            if is_supported_order(order):
                call.loop, call.order = loop, Operand(args[0], steps[0])
                call.x, call.out = Operand(args[1], steps[1]), Operand(args[2], steps[2])
                return evaluate_call(&call, dimensions[0], 6 + 0.2 * fabs(order))
    return call_scipy(loop.signature, args, dimensions, steps)


cdef object create_ufunc(Operation operation, const char* name):
    cdef bint is_unary = operation == ORDER_0 or operation == ORDER_1
    cdef int signature
    for signature in range(<int>SIGNATURE_COUNT):
        loops[<int>operation][signature] = Loop(operation, <Signature>signature)
        loop_addresses[<int>operation][signature] = &loops[<int>operation][signature]
        unary_functions[signature % 2] = <PyUFuncGenericFunction>run_unary_loop
        binary_functions[signature] = <PyUFuncGenericFunction>run_binary_loop
    return PyUFunc_FromFuncAndData(
        &unary_functions[0] if is_unary else &binary_functions[0], loop_addresses[<int>operation],
        &unary_types[0] if is_unary else &binary_types[0], 4 if operation == INTEGER_ORDER else 2,
        1 if is_unary else 2, 1, PyUFunc_None, name, NULL, 0,
    )


def create_ufuncs(thread_runner, scipy_jv_getter, list listeners):
    """Return the ufuncs j0, j1, jv, and the spherical j_n and j_n' for 0 <= n <= MAX_ORDER.

    `thread_runner(call_address, count, microseconds)` must call `evaluate_slice` on slices that
    cover range(count). `scipy_jv_getter(is_complex)` returns SciPy's ufunc. It is called for the
    first fallback, and for every fallback while `listeners` is not empty.
    """
    global run_in_threads, get_scipy_jv, fallback_listeners
    run_in_threads, get_scipy_jv, fallback_listeners = thread_runner, scipy_jv_getter, listeners
    return (
        create_ufunc(ORDER_0, "j0"),
        create_ufunc(ORDER_1, "j1"),
        create_ufunc(INTEGER_ORDER, "jv"),
        create_ufunc(SPHERICAL_VALUE, "spherical_jn"),
        create_ufunc(SPHERICAL_SLOPE, "spherical_jn_derivative"),
    )
