"""Derive the polynomials of J0, J1, sin and cos with mpmath, and write them as a C header.

    python tools/bessel_coefficients.py > src/lsscov/_kernels/bessel_coefficients.h

Below SPLIT, with t = 2 x^2 / SPLIT^2 - 1:   J0 = 1 - x^2 near0(t)   and   J1 = x near1(t).
Above it, with t = 2 SPLIT^2 / x^2 - 1:
    Jn = modulus_n(t) / sqrt(x) * cos(x - (2n + 1) pi / 4 + phase_n(t) / x).
Each polynomial interpolates at Chebyshev points, at the lowest degree that meets its tolerance.
"""

import mpmath as mp

mp.mp.dps = 50
SPLIT = 6


def make_series_target(order):
    def function(t):
        x = SPLIT * mp.sqrt((t + 1) / 2)
        return (1 - mp.besselj(0, x)) / x**2 if order == 0 else mp.besselj(1, x) / x

    return function


def make_asymptotic_target(order, part):
    def function(t):
        x = SPLIT / mp.sqrt((t + 1) / 2)
        envelope = mp.hankel1(order, x) * mp.expj((2 * order + 1) * mp.pi / 4 - x)
        return abs(envelope) * mp.sqrt(x) if part == "modulus" else mp.arg(envelope) * x

    return function


def evaluate_cosine_remainder(u):
    """(cos r - 1) / r^2, in u = r^2."""
    return (mp.cos(mp.sqrt(u)) - 1) / u


def evaluate_sine_remainder(u):
    """(sin r - r) / r^3, in u = r^2."""
    return (mp.sinc(mp.sqrt(u)) - 1) / u


def print_coefficients(name, function, tolerance, interval=(-1, 1)):
    low, high = interval
    points = [low + (high - low) * (mp.mpf(i) + 0.01) / 100.02 for i in range(101)]
    exact = [function(point) for point in points]
    for size in range(6, 30):
        coefficients = mp.chebyfit(function, interval, size, asc=True)
        values = [mp.polyval(coefficients, point, asc=True) for point in points]
        if max(abs(a - b) for a, b in zip(values, exact, strict=True)) < tolerance:
            break
    print(f"\nenum {{ {name.upper()}_SIZE = {size} }};\nstatic const double {name}[] = {{")
    for start in range(0, size, 3):
        print("    " + " ".join(f"{float(c)!r}," for c in coefficients[start : start + 3]))
    print("};")


print("/* Written by tools/bessel_coefficients.py. Constant terms come first. */")
print(f"#pragma once\n\n#define SPLIT {SPLIT}.0")
for order in (0, 1):
    print_coefficients(f"near{order}", make_series_target(order), 5e-18)
    print_coefficients(f"modulus{order}", make_asymptotic_target(order, "modulus"), 3e-16)
    print_coefficients(f"phase{order}", make_asymptotic_target(order, "phase"), 2e-15)
print_coefficients("cosine", evaluate_cosine_remainder, 5e-17, (0, 1.65**2))
print_coefficients("sine", evaluate_sine_remainder, 5e-17, (0, 1.65**2))

# Pi in parts of 26 bits, so that their products with an integer below 2^27 are exact.
print()
remainder = +mp.pi
for name in ("PI_HIGH", "PI_MIDDLE"):
    with mp.workprec(26):
        part = +remainder
    print(f"#define {name} {float(part)!r}")
    remainder -= part
print(f"#define PI_LOW {float(remainder)!r}")
