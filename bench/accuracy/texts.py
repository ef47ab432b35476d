"""Cases in which the first three layers of MiniLM get a short fine-tune."""

import gzip
import json
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from bench.accuracy.problem import Problem, Score, accuracy

MODEL, LONGEST = "sentence-transformers/all-MiniLM-L6-v2", 64


class Encoder(nn.Module):
    """Maps places in `vocabulary`, where 0 is padding, to a text's or its tokens' features."""

    def __init__(self, vocabulary: Tensor, pools: bool) -> None:
        from transformers import AutoModel

        super().__init__()
        settings: dict[str, Any] = {"num_hidden_layers": 3, "attention_probs_dropout_prob": 0.0}
        self.model = AutoModel.from_pretrained(MODEL, add_pooling_layer=False, **settings)
        # The optimiser would spend most of a step on the words that no text has.
        rows = self.model.get_input_embeddings().weight.detach()[vocabulary]
        self.model.set_input_embeddings(nn.Embedding.from_pretrained(rows, freeze=False))
        self.pools = pools

    def forward(self, ids: Tensor) -> Tensor:
        ids = ids[:, : int((ids > 0).sum(1).max())]
        tokens, real = self.model(ids, ids > 0).last_hidden_state, (ids > 0)[..., None]
        if self.pools:
            return (tokens * real).sum(1) / real.sum(1)
        return F.pad(tokens, (0, 0, 0, LONGEST - ids.shape[1]))


def by_length(ids: Tensor, size: int) -> Iterable[Tensor]:
    """Random batches of texts that are about equally long, to save padding."""
    pools = torch.randperm(len(ids)).split(12 * size)
    rows = torch.cat([pool[(ids[pool] > 0).sum(1).argsort(stable=True)] for pool in pools])
    batches = rows.split(size)
    return [batches[j] for j in torch.randperm(len(batches))]


def entity_f1(tags: list[str]) -> Score:
    """The F1 of whole entities, which `tags` mark as B-kind, I-kind and O."""

    def entities(labels: Tensor) -> set[tuple[int, int, str]]:
        found: list[tuple[int, int, str]] = []
        for at, tag in enumerate(tags[label] for label in labels.tolist()):
            if tag[0] == "I" and found and found[-1][1:] == (at, tag[2:]):
                found[-1] = found[-1][0], at + 1, tag[2:]
            elif tag != "O":
                found.append((at, at + 1, tag[2:]))
        return set(found)

    def score(_: Tensor, predicted: Tensor, true: Tensor) -> float:
        got, wanted = entities(predicted), entities(true)
        return 200 * len(got & wanted) / (len(got) + len(wanted))

    return score


def fine_tune(file: Path, task: str, labels: str = "clean") -> Problem:
    """`task` is "intents", with a class for each text, or "tags", with one for each word."""
    from transformers import AutoTokenizer

    data = json.loads(gzip.decompress(file.read_bytes()))[task]
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    by_word, truth = task == "tags", [row["clean"] for row in data["test"]]
    names = sorted({tag for tags in truth for tag in tags} if by_word else set(truth))

    def encode(split: str, key: str) -> tuple[Tensor, Tensor]:
        rows, shape = data[split], {"truncation": True, "padding": "max_length"}
        texts = [row["text"] for row in rows]
        tokens = tokenizer(texts, is_split_into_words=by_word, max_length=LONGEST, **shape)
        ids = torch.tensor(tokens["input_ids"])
        if not by_word:
            return ids, torch.tensor([names.index(row[key]) for row in rows])
        y = torch.full_like(ids, -100)
        for i, row in enumerate(rows):
            for word, tag in enumerate(row[key]):
                if span := tokens.word_to_tokens(i, word):
                    y[i, span.start] = names.index(tag)
        return ids, y

    (x, y), (x_test, y_test) = encode("train", labels), encode("test", "clean")
    vocabulary, places = torch.cat([x, x_test]).unique(return_inverse=True)
    by_size = (x_test > 0).sum(1).argsort(stable=True)
    return Problem(
        train=(places[: len(x)], y),
        test=(places[len(x) :][by_size], y_test[by_size]),
        classes=len(names),
        dim=384,
        body=partial(Encoder, vocabulary, not by_word),
        optimizer=partial(torch.optim.AdamW, lr=5e-5, fused=True),
        batch=16,
        epochs=3,
        score=entity_f1(names) if by_word else accuracy,
        rates=(60,),
        warmup=0.1,
        clip=1.0,
        batches=by_length,
    )
