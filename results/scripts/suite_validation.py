"""Check the behavioural suites themselves: can a shortcut pass them, and does a strong model agree with their labels?

    python results/scripts/suite_validation.py [--cache predictions.json]

Writes results/suite_validation_{controls,templates}.csv and results/suite_validation.json.
"""

import argparse
import json
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

from debias_nli.files import csv_text, read_json, write_json, write_text
from debias_nli.measure.suites.cases import make_cases
from debias_nli.measure.suites.controls import score_controls
from debias_nli.measure.suites.scoring import pass_rates, score_cases
from debias_nli.models.predictors import FunctionPredictor
from debias_nli.provenance import provenance

MODEL = "facebook/bart-large-mnli"
SEED = 0
SAMPLE = 16  # Cases from each template, rounded up to whole contrast groups
BATCH_SIZE = 32
RESULTS = Path(__file__).parents[1]


def strong_model(cache_path: Path | None) -> FunctionPredictor:
    """The model in bfloat16. With a cache, editing a template costs only that template's pairs."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForSequenceClassification.from_pretrained(MODEL, dtype=torch.bfloat16).eval()
    cache = read_json(cache_path) if cache_path and cache_path.exists() else {}

    def predict(pairs: pd.DataFrame) -> np.ndarray:
        keys = [json.dumps(pair) for pair in zip(pairs["premise"], pairs["hypothesis"], strict=True)]
        missing = sorted((key for key in keys if key not in cache), key=len)
        for start in range(0, len(missing), BATCH_SIZE):
            batch = missing[start : start + BATCH_SIZE]
            inputs = tokenizer([tuple(json.loads(key)) for key in batch], padding=True, return_tensors="pt")
            with torch.inference_mode():
                cache.update(zip(batch, model(**inputs).logits.float().softmax(dim=1).tolist(), strict=True))
            if cache_path:
                write_json(cache_path, cache)
        return np.array([cache[key] for key in keys])

    return FunctionPredictor(predict, [model.config.id2label[position] for position in range(3)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cache", type=Path, help="a file that keeps the model's predictions between runs")
    arguments = parser.parse_args()

    cases = make_cases(seed=SEED)
    sample = make_cases(seed=SEED, cases_per_template=SAMPLE)
    controls = pass_rates(score_controls(cases), ["suite", "model"])
    outcomes = score_cases(strong_model(arguments.cache), sample)
    templates = pass_rates(outcomes, ["suite", "template", "kind"])
    write_text(RESULTS / "suite_validation_controls.csv", csv_text(controls.round(4)))
    write_text(RESULTS / "suite_validation_templates.csv", csv_text(templates.round(4)))
    summary = {
        "command": "python results/scripts/suite_validation.py",
        "model": MODEL,
        "dtype": "bfloat16",
        "seed": SEED,
        "cases": len(cases),
        "sampled_cases": len(sample),
        "pass_rate": round(outcomes["passed"].mean(), 4),
        "suites": pass_rates(outcomes, ["suite"]).set_index("suite").round(4).to_dict("index"),
    }
    write_json(RESULTS / "suite_validation.json", summary | provenance())

    print(controls.round(3).to_string(index=False))
    for row in templates[templates["pass_rate"] < 0.8].itertuples():
        print(f"\n{row.suite} / {row.template}: {row.failures} of {row.cases} fail")
        failures = outcomes[~outcomes["passed"] & (outcomes["template"] == row.template)]
        for case in failures.itertuples():
            print(f"  {case.premise} | {case.hypothesis} | expected {case.label}, answered {case.prediction}")


if __name__ == "__main__":
    main()
