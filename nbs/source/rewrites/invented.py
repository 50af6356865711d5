"""A few invented sentences, on which the pages of this folder show each rule at work."""

import pandas as pd

from debias_nli.methods.rewrites.material import parse_material

_SENTENCES = ["A nurse is opening a window.", "A pilot is reading a map.", "The river flooded a quiet valley."]


def _material(premises, hypotheses, label=None):
    return parse_material(pd.DataFrame({"premise": premises, "hypothesis": hypotheses, "label": label}))


def other_sentences():
    return _material(_SENTENCES, _SENTENCES)


def parsed(text):
    return _material([text], [text]).sentences[0]


def clause_of(text):
    return parsed(text).clause


def pair_of(premise, hypothesis, label):
    return _material([premise], [hypothesis], label).pairs[0]


def shown(rewrites):
    pd.set_option("display.max_colwidth", None)
    return pd.DataFrame(list(rewrites), columns=["premise", "hypothesis", "label"])
