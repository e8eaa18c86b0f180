"""Run all benchmarks with `python bench`, or some sections with `python bench fits formats`.

Each row checks that both results agree before timing. OMP_NUM_THREADS=1 times one thread.
"""

import importlib
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1] / "tests"))

SECTIONS = [
    "covariance",
    "special",
    "text",
    "mocks",
    "errors",
    "regularization",
    "estimators",
    "angular",
    "surveys",
    "masks",
    "projection",
    "fits",
    "formats",
    "functions",
    "commands",
    "scale",
    "hardware",
]

if __name__ == "__main__":
    from harness import print_header, print_machine

    print_machine()
    for section in sys.argv[1:] or SECTIONS:
        module = importlib.import_module(section)
        print_header(module.__doc__.splitlines()[0], getattr(module, "COLUMNS", None))
        module.run()
