"""Frozen pretrained encoders of pictures (timm) and texts (sentence-transformers), and a cache."""

from .choice import Encoder, default_encoder, encoder_for, load_encoder
from .embedding import Embedded, embed
from .pictures import ImageEncoder
from .texts import TextEncoder

__all__ = [
    "Embedded",
    "Encoder",
    "ImageEncoder",
    "TextEncoder",
    "default_encoder",
    "embed",
    "encoder_for",
    "load_encoder",
]
