"""Our side of each benchmark. Training is `Learner.fit`, with the callbacks that a run has."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import torch
from fastai.callback.core import Callback, CancelBatchException, CancelValidException
from harness import Work

from debias_nli import load_predictor
from debias_nli.data.batches import PairDataset, PairLoaders
from debias_nli.devices import without_denormals
from debias_nli.experiments.training.config import make_config
from debias_nli.experiments.training.epochs import History
from debias_nli.experiments.training.fitting import make_learner
from debias_nli.measure.probes import Encoded, probe_max20
from debias_nli.methods.expert_loss import ExpertLoss
from debias_nli.methods.learner import NLILearner
from debias_nli.methods.registry import make_methods
from debias_nli.models.prefix_tree import prefix_tree


class TrainOnly(History):
    def before_validate(self) -> None:
        raise CancelValidException

    def after_validate(self) -> None:
        pass


def learner(data: PairDataset, vectors: Any, device: str, method: str, options: dict[str, Any]) -> NLILearner:
    config = make_config(options)
    architecture = config.model if vectors is not None else config.checkpoint(config.model)
    dev = PairDataset(data.pairs[:8], data.tokenizer, data.labels)
    dls = PairLoaders([data, dev], config.batch_size, config.batching == "sorted", device, vectors, architecture)
    methods = make_methods(method, config.method_options).values()
    for each in methods:
        if isinstance(each, ExpertLoss):  # The expert is given, and its values do not change the time
            each.expert_probabilities = torch.rand(len(data), 3).softmax(dim=1).numpy()
    learn = make_learner(config, dls, 0, methods).add_cb(TrainOnly(method))
    learn.metrics = []
    return learn.remove_cb(learn.progress)


def one_epoch(learn: NLILearner, *cbs: Callback) -> None:
    with learn.no_logging(), without_denormals():
        learn.fit(1, 1e-4, cbs=list(cbs))


def training(*arguments: Any) -> Work:
    learn = learner(*arguments)

    def work(_: int) -> tuple[float, None]:
        one_epoch(learn)
        return learn.dls.train.n, None

    return work


def needed_gigaflops(learn: NLILearner) -> float:
    """The LSTM's products in an epoch, once for each distinct word and prefix of a batch. The heads are left out."""
    lstm, counts = learn.model.encoder.directions[0], []

    def count(callback: Callback) -> None:
        tokens = torch.nn.utils.rnn.pad_sequence([row for part in callback.xb for row in part.cpu()], batch_first=True)
        tree = prefix_tree(tokens, (tokens != 0).sum(dim=1))
        # A prefix's recurrent product is made forwards and twice backwards; a frozen word's needs no second.
        recurrent, words = len(tree.tokens) - tree.levels[0].stop, len(tree.tokens[1:].unique())
        counts.append(2 * 4 * lstm.hidden_size * (3 * recurrent * lstm.hidden_size + 2 * words * lstm.input_size))
        raise CancelBatchException

    one_epoch(learn, Callback(before_batch=count))
    return sum(counts) / 1e9


def profile(*arguments: Any) -> pd.Series:
    """The share of an epoch that each of the costliest operations takes."""
    learn = learner(*arguments)
    one_epoch(learn)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profiler:
        one_epoch(learn)
    times = pd.Series({event.key: event.self_cpu_time_total for event in profiler.key_averages()})
    return (times / times.sum()).nlargest(5)


def probes(splits: list[PairDataset], vectors: torch.Tensor, device: str, options: dict[str, Any]) -> Work:
    predictor = learner(splits[0], vectors, device, "baseline", options).to_predictor()

    def work(_: int) -> tuple[float, None]:
        probe_max20(*(Encoded(predictor.encode(data.pairs).to(device), data.targets.to(device)) for data in splits))
        return 20, None

    return work


def predicting(folder: str, parts: list[pd.DataFrame], device: str) -> Work:
    predictor = load_predictor(folder, device=device)
    return lambda number: (len(predictor(parts[number])), None)


def answering(model: str, device: str, precision: str) -> Callable[[pd.DataFrame], np.ndarray]:
    predictor = load_predictor(model, device=device, precision=precision)
    return lambda pairs: np.array(predictor.labels)[predictor(pairs).argmax(axis=1)]
