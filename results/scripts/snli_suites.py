"""The behavioural suites on the twelve models of snli_table.py, each compared with the baseline of its own seed.

    python results/scripts/snli_suites.py

Writes results/snli_suites.csv and results/snli_suite_comparisons.csv.
"""

import pandas as pd
from snli_table import FOLDERS, RESULTS

from debias_nli import check, load_run


def main() -> None:
    checks = {}
    for seed, folder in FOLDERS.items():
        found = load_run(folder)
        checks[seed] = check({method: found.model(method) for method in found.summary.index})
    for part, name in (("table", "snli_suites"), ("comparisons", "snli_suite_comparisons")):
        table = pd.concat(getattr(result, part).assign(seed=seed) for seed, result in checks.items())
        table.to_csv(RESULTS / f"{name}.csv", index=False, float_format="%.4g")


if __name__ == "__main__":
    main()
