"""The encoder of texts."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from torch import Tensor, nn

from student_ext.data import InputError

from .hub import loading

ENGLISH_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
MULTILINGUAL_ENCODER = "ibm-granite/granite-embedding-107m-multilingual"
_MOST_PIECES = 16
_PROBE = "A naïve İstanbul café's 12,345 ＷＩＤＥ #Words:\t中文 ภาษาไทย ё 🙂 " + "long" * 30
_MARK = "student_ext.txt"


class TextEncoder(nn.Module):
    """A sentence-transformers model, which maps `transform`ed texts to [B, dim].

    `name` is a hub repository or a folder.
    """

    def __init__(self, name: str = ENGLISH_ENCODER) -> None:
        try:
            from sentence_transformers import SentenceTransformer
        except ModuleNotFoundError as error:
            raise InputError(
                f'{error}. For texts, run in the project\'s folder: pip install ".[text]"'
            ) from error
        super().__init__()
        with loading(name):
            model = SentenceTransformer(name, device="cpu", model_kwargs={"dtype": "float32"})
        self.name, self.model = name, model.float().requires_grad_(False)
        prompt = model.prompts.get(model.default_prompt_name or "")
        self.preprocessing: dict[str, Any] = {"prompt": prompt, "most_tokens": model.max_seq_length}
        empty = model.preprocess([""], prompt=prompt)
        # Pooling can leave the prompt out. Its length is no input, so that an export has it too.
        self._constants = {name: empty[name] for name in empty.keys() & {"prompt_length"}}
        # The prompt and the special tokens take a part of the limit.
        self._room: Any = (model.max_seq_length or math.inf) - empty["input_ids"].shape[-1]
        self.dim = self._width()

    @classmethod
    def stored(cls, folder: str | Path) -> TextEncoder:
        """Open what `save` wrote, so that it embeds as it did then."""
        encoder = cls(str(folder))
        if not Path(folder, _MARK).exists():  # releases before 0.2.0 ignored these two settings
            encoder.model.set_pooling_include_prompt(True)
            encoder.model.truncate_dim = None
            encoder.dim = encoder._width()
        return encoder

    def _width(self) -> int:
        return self.eval()(self.transform(["a"])).shape[1]

    def transform(self, texts: Sequence[str]) -> dict[str, Tensor]:
        """Return a batch of padded tokens. A text is cut at the model's limit."""
        tokens = self.model.preprocess(list(texts), prompt=self.preprocessing["prompt"])
        return {name: value for name, value in tokens.items() if isinstance(value, Tensor)}

    def forward(self, tokens: dict[str, Tensor]) -> Tensor:
        embeddings = self.model(tokens | self._constants)["sentence_embedding"]
        return embeddings[:, : self.model.truncate_dim]

    def pieces(self, text: str) -> list[tuple[str, float]]:
        """Cut a text that is past the model's limit into passages, each with its share of it.

        Of a very long text, passages are taken at even steps from the first to the last.
        """
        tokenizer, room = self.model.tokenizer, self._room
        if len(text) <= room or len(tokens := tokenizer.tokenize(text, verbose=False)) <= room:
            return [(text, 1)]
        starts = np.arange(0, len(tokens), room)
        taken = np.linspace(0, len(starts) - 1, min(len(starts), _MOST_PIECES), dtype=int)
        passages = [tokens[start : start + room] for start in starts[taken]]
        total = sum(map(len, passages))
        return [(tokenizer.convert_tokens_to_string(p), len(p) / total) for p in passages]

    def settings(self) -> list[Any]:
        """Return what decides an embedding, apart from the layers and their weights."""
        vocabulary = sorted(self.model.tokenizer.get_vocab().items())
        # The probe's tokens show how the tokenizer treats case, accents and scripts.
        return [self.preprocessing, vocabulary, self.transform([_PROBE])["input_ids"].tolist()]

    def save(self, folder: str | Path) -> None:
        """Write the current weights and the tokenizer, for `load_encoder`."""
        self.model.save(str(folder), create_model_card=False)
        Path(folder, _MARK).write_text("This encoder follows include_prompt and truncate_dim.\n")
