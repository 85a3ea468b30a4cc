import argparse
import warnings
from importlib import import_module

from benchmarks.record import DOCS, Record, publish

SUITES = (
    "speed",
    "matrix",
    "layers",
    "gpu",
    "scale",
    "growth",
    "cluster",
    "quality",
    "ground_truth",
    "heterogeneous",
    "sag_pool",
    "pretraining",
    "tage",
    "tage_time",
)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description="Measure what is missing.")
    parser.add_argument("suites", nargs="*", metavar="suite", help=f"of {SUITES}; default: all")
    parser.add_argument("--redo", action="store_true", help="measure again what is recorded")
    parser.add_argument(
        "--only", nargs="+", default=(), help="words that a key must all hold; a,b for either"
    )
    parser.add_argument("--tidy", action="store_true", help="drop results that newer ones replace")
    parser.add_argument("--publish", action="store_true", help="write tables and pictures to docs/")
    options = parser.parse_args()
    if unknown := set(options.suites) - set(SUITES):
        parser.error(f"unknown suite {unknown.pop()}: choose from {SUITES}")
    warnings.simplefilter("ignore", DeprecationWarning)
    for name in options.suites or SUITES:
        suite, record = (
            import_module(f"benchmarks.{name}"),
            Record(name, options.redo, options.only),
        )
        suite.run(record)
        if options.tidy:
            record.tidy()
        tables = suite.report(record.rows())
        print(f"\n## {name}\n\n{tables}")
        if options.publish:
            publish(name, tables)
            getattr(suite, "draw", lambda *_: None)(record.rows(), DOCS / "images")


if __name__ == "__main__":
    main()
