"""What people use now, written fairly: the same models, optimisers, threads and precision as ours.

Each gets its text already tokenised, and is timed from its loader onwards, as ours is.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
import torch.nn.functional as F
from harness import Work, clock
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence
from torch.utils.data import DataLoader

from debias_nli.data.batches import PairDataset
from debias_nli.methods.adversarial import scale_gradient

DTYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


def plain_head(inputs: int, kind: str) -> nn.Module:
    if kind == "linear":
        return nn.Linear(inputs, 3)
    if kind == "mlp":
        return nn.Sequential(nn.Linear(inputs, 512), nn.Tanh(), nn.Linear(512, 512), nn.Tanh(), nn.Linear(512, 3))
    return nn.Sequential(nn.Linear(inputs, 512), nn.Linear(512, 512), nn.Linear(512, 3))


class PlainInferSent(nn.Module):
    """One-way LSTM on packed sequences, its last state, and a Python loop over the adversaries."""

    def __init__(self, vectors: torch.Tensor, dim: int, head: str, adversaries: int = 20) -> None:
        super().__init__()
        self.embedding = nn.Embedding.from_pretrained(vectors)
        self.lstm = nn.LSTM(vectors.shape[1], dim, batch_first=True)
        self.classifier = plain_head(4 * dim, "stacked")
        self.adversaries = nn.ModuleList(plain_head(dim, head) for _ in range(adversaries))

    def encode(self, tokens: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        vectors = self.embedding(tokens.to(self.embedding.weight.device))
        return self.lstm(pack_padded_sequence(vectors, lengths, batch_first=True, enforce_sorted=False))[1][0][0]

    def classify(self, premise: torch.Tensor, hypothesis: torch.Tensor) -> torch.Tensor:
        features = [hypothesis, premise, (hypothesis - premise).abs(), hypothesis * premise]
        return self.classifier(torch.cat(features, dim=1))

    def loss(self, premises: Any, hypotheses: Any, labels: torch.Tensor, encode_again: bool = False) -> torch.Tensor:
        share, labels = 0.5 / len(self.adversaries), labels.to(self.embedding.weight.device)
        encoded = self.encode(*hypotheses)
        premise, hypothesis = (scale_gradient(part, 1 - share) for part in (self.encode(*premises), encoded))
        loss = F.cross_entropy(self.classify(premise, hypothesis), labels)
        for adversary in self.adversaries:
            seen = self.encode(*hypotheses) if encode_again else encoded
            loss = loss + F.cross_entropy(adversary(scale_gradient(seen, -share)), labels)
        return loss


class PlainDefaults(PlainInferSent):
    """The same with the defaults of `run --model lstm`: max pooling, and a classifier with activations."""

    def __init__(self, vectors: torch.Tensor, dim: int, head: str, adversaries: int = 20) -> None:
        super().__init__(vectors, dim, head, adversaries)
        self.classifier = plain_head(4 * dim, "mlp")

    def encode(self, tokens: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        vectors = self.embedding(tokens.to(self.embedding.weight.device))
        states = self.lstm(pack_padded_sequence(vectors, lengths, batch_first=True, enforce_sorted=False))[0]
        return pad_packed_sequence(states, padding_value=-torch.inf)[0].max(dim=0).values


def _padded(sentences: Any) -> tuple[torch.Tensor, torch.Tensor]:
    return pad_sequence(list(sentences), batch_first=True), torch.tensor([len(sentence) for sentence in sentences])


def collate(items: list[Any]) -> tuple[Any, Any, torch.Tensor]:
    premises, hypotheses, labels = zip(*items, strict=True)
    return _padded(premises), _padded(hypotheses), torch.stack(labels)


def plain_loader(data: PairDataset) -> DataLoader:
    return DataLoader([data[row] for row in range(len(data))], batch_size=64, shuffle=True, collate_fn=collate)


def _autocast(device: str, precision: str) -> Any:
    return torch.autocast(torch.device(device).type, DTYPES[precision], enabled=precision != "fp32")


def plain_loop(
    data: PairDataset, vectors: torch.Tensor, dim: int, head: str, device: str, precision: str, again: bool = False
) -> Work:
    model = PlainInferSent(vectors, dim, head).to(device)
    return _epoch(model, torch.optim.SGD(model.parameters(), lr=0.01, fused=True), data, device, precision, again)


def plain_adam_loop(data: PairDataset, dev: PairDataset, vectors: torch.Tensor, device: str, precision: str) -> Work:
    """An epoch with twenty linear adversaries, and then the dev accuracy."""
    model, dev_loader = PlainDefaults(vectors, 256, "linear").to(device), plain_loader(dev)
    epoch = _epoch(model, torch.optim.Adam(model.parameters(), fused=True), data, device, precision)

    def work(number: int) -> tuple[float, None]:
        epoch(number)
        with torch.no_grad(), _autocast(device, precision):
            for premises, hypotheses, labels in dev_loader:
                (model.classify(model.encode(*premises), model.encode(*hypotheses)).argmax(dim=1).cpu() == labels).sum()
        return len(data), None

    return work


def _epoch(model: Any, optimizer: Any, data: PairDataset, device: str, precision: str, again: bool = False) -> Work:
    loader = plain_loader(data)
    scaler = torch.amp.GradScaler(torch.device(device).type, enabled=precision == "fp16")

    def step(batch: Any, again: bool) -> None:
        with _autocast(device, precision):
            loss = model.loss(*batch, encode_again=again)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()

    def work(_: int) -> tuple[float, None]:
        for batch in loader:
            step(batch, again)
        return len(data), None

    if again:  # Too slow for a whole round of warming up
        step(next(iter(loader)), False)

    return work


def matrix_product(device: str, precision: str) -> Work:
    size, repeats = (4096, 1) if device == "cpu" else (8192, 20)
    left, right = torch.randn(2, size, size, device=device, dtype=DTYPES[precision])

    def work(_: int) -> tuple[float, None]:
        for _ in range(repeats):
            torch.mm(left, right)
        return 2 * size**3 * repeats / 1e9, None

    return work


def probes_in_turn(splits: list[PairDataset], vectors: torch.Tensor, dim: int, device: str) -> Work:
    """`probe_max20`'s schedule for one head, running the encoder on every batch. Twenty take twenty times as long."""
    model = PlainInferSent(vectors, dim, "linear", 0).to(device).requires_grad_(False)
    train, dev, test = map(plain_loader, splits)

    def accuracy(head: nn.Module, loader: DataLoader) -> float:
        hits = [head(model.encode(*hypotheses)).argmax(dim=1).cpu() == labels for _, hypotheses, labels in loader]
        return torch.cat(hits).float().mean().item()

    def work(_: int) -> tuple[float, None]:
        head, best, stalls = plain_head(dim, "linear").to(device), -1.0, 0
        optimizer = torch.optim.SGD(head.parameters(), lr=0.1)
        for _ in range(20):
            for _, hypotheses, labels in train:
                optimizer.zero_grad()
                F.cross_entropy(head(model.encode(*hypotheses)), labels.to(device)).backward()
                optimizer.step()
            if (found := accuracy(head, dev)) > best:
                best = found
            elif (stalls := stalls + 1) == 3:
                break
            else:
                optimizer.param_groups[0]["lr"] /= 5
        accuracy(head, test)
        return 1, None

    return work


def hub_trainer(folder: str, pairs: pd.DataFrame, labels: np.ndarray, pad: bool, device: str, precision: str) -> Work:
    """transformers' `Trainer`, taking `pairs` in their order. Its start-up is not counted."""
    import transformers

    class Stopwatch(transformers.TrainerCallback):
        def on_epoch_begin(self, *args: Any, **kwargs: Any) -> None:
            self.started = clock()

        def on_epoch_end(self, *args: Any, **kwargs: Any) -> None:
            self.seconds = clock() - self.started

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    padding = {"padding": "max_length" if pad else False, "truncation": True}
    padding["max_length"] = min(128, tokenizer.model_max_length)
    rows = zip(pairs["premise"], pairs["hypothesis"], labels.tolist(), strict=True)
    items = [dict(tokenizer(premise, hypothesis, **padding), label=label) for premise, hypothesis, label in rows]
    arguments = transformers.TrainingArguments(
        tempfile.gettempdir(),
        per_device_train_batch_size=64,
        num_train_epochs=1,
        train_sampling_strategy="sequential",
        optim="adamw_torch_fused",
        max_grad_norm=0,
        bf16=precision == "bf16",
        fp16=precision == "fp16",
        use_cpu=device == "cpu",
        save_strategy="no",
        disable_tqdm=True,
    )
    model, watch = transformers.AutoModelForSequenceClassification.from_pretrained(folder), Stopwatch()
    trainer = transformers.Trainer(model, arguments, train_dataset=items, processing_class=tokenizer, callbacks=[watch])
    trainer.remove_callback(transformers.PrinterCallback)

    def work(_: int) -> tuple[float, float]:
        trainer.train()
        return len(items), watch.seconds

    return work


def hub_pipeline(folder: str, parts: list[pd.DataFrame], device: str) -> Work:
    from transformers import pipeline

    classify = pipeline("text-classification", folder, device=device, batch_size=32, top_k=None)

    def work(number: int) -> tuple[float, None]:
        pairs = parts[number].rename(columns={"premise": "text", "hypothesis": "text_pair"})
        return len(classify(pairs[["text", "text_pair"]].to_dict("records"))), None

    return work


def export_onnx(model: str, folder: Path) -> None:
    """Write the model as `fp32.onnx`, with its layers fused by ONNX Runtime's own optimiser, and as `int8.onnx`."""
    import onnx
    import transformers
    from onnxruntime.quantization import QuantType, quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    class Logits(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            kind = transformers.AutoModelForSequenceClassification
            self.classifier = kind.from_pretrained(model, attn_implementation="eager")

        def forward(self, *inputs: torch.Tensor) -> torch.Tensor:
            return self.classifier(**dict(zip(example, inputs, strict=True))).logits

    tokenizer, plain = transformers.AutoTokenizer.from_pretrained(model), str(folder / "plain.onnx")
    example = tokenizer(["A dog runs.", "A tall man sings."], ["It moves.", "He sings."], padding=True)
    example = example.convert_to_tensors("pt")
    shapes = {"input_names": list(example), "dynamic_axes": {name: {0: "rows", 1: "tokens"} for name in example}}
    torch.onnx.export(Logits().eval(), tuple(example.values()), plain, dynamo=False, **shapes)
    optimize_model(plain).save_model_to_file(str(folder / "fp32.onnx"))
    options = {"per_channel": True, "reduce_range": not torch.cpu._is_vnni_supported(), "weight_type": QuantType.QInt8}
    types = {"DefaultTensorType": onnx.TensorProto.FLOAT}
    quantize_dynamic(folder / "fp32.onnx", folder / "int8.onnx", extra_options=types, **options)


def onnx_runtime(model: str, file: Path) -> Callable[[pd.DataFrame], np.ndarray]:
    """Class names from ONNX Runtime on the CPU, in batches of 32 that are sorted by length."""
    import onnxruntime
    import transformers

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    session = onnxruntime.InferenceSession(file, options, providers=["CPUExecutionProvider"])
    tokenizer, config = (kind.from_pretrained(model) for kind in (transformers.AutoTokenizer, transformers.AutoConfig))
    inputs = [each.name for each in session.get_inputs()]
    types = {each.name: np.int32 if "int32" in each.type else np.int64 for each in session.get_inputs()}

    def answer(pairs: pd.DataFrame) -> np.ndarray:
        tokens, found = tokenizer(pairs["premise"].tolist(), pairs["hypothesis"].tolist()), np.empty(len(pairs), int)
        order = np.argsort([len(ids) for ids in tokens["input_ids"]])
        for rows in np.split(order, range(32, len(order), 32)):
            batch = tokenizer.pad({name: [tokens[name][row] for row in rows] for name in inputs})
            found[rows] = session.run(None, {name: np.array(batch[name], types[name]) for name in inputs})[0].argmax(1)
        return np.array([config.id2label[number].lower() for number in found])

    return answer
