"""Print a paper's table, with your own runs' scores in it."""

import argparse

from cavp_jax.cli import score


def arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", metavar="NAME", help="a table's config, such as cavp_table3")
    parser.add_argument("runs", metavar="RUNS_DIR", help="a folder with runs in it")
    parser.add_argument("--format", choices=("markdown", "latex", "csv"), default="markdown")
    score.add_tokenizer(parser)
    either = parser.add_mutually_exclusive_group()
    either.add_argument(
        "--baseline",
        default="",
        metavar="ROW",
        help="mark differences from it (default: the first)",
    )
    either.add_argument(
        "--compare", nargs=2, metavar="ROW", help="print two rows' difference, with an interval"
    )


def run(options: argparse.Namespace) -> None:
    from cavp_jax.tables.definition import load_table
    from cavp_jax.tables.fill import compare_rows, fill_from_runs
    from cavp_jax.tables.formats import formatted

    table = load_table(options.name)
    if options.compare:
        first, second = options.compare
        sheets = compare_rows(table, options.runs, first, second, options.tokenizer)
    else:
        sheets = fill_from_runs(table, options.runs, options.baseline, options.tokenizer)
    print(formatted(sheets, options.format), end="")
