"""SmolLM2's tokenizer, loaded once, and small tokenizers with other models' habits."""

import copy
import tempfile
from functools import cache
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoTokenizer, TokenizersBackend

from ekiden.models.source import fetch
from router.text.model_text import ModelText
from tests.support.templates import TEMPLATES

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>"]


@cache
def smollm2_text():
    return ModelText.load(SMOLLM2, None)


@cache
def smollm2_reference():
    """transformers' tokenizer, untouched by Ekiden."""
    return AutoTokenizer.from_pretrained(fetch(SMOLLM2, weights=False))


def encode(text):
    return smollm2_reference().encode(text, add_special_tokens=False)


def sentencepiece_style(template=None):
    """Llama 2's BOS, dropped opening space and byte fallback, and Qwen's tags that are not special."""
    pieces = ["<s>", "</s>", "▁", "a", "b", "▁a", "▁b", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocab = {piece: id_ for id_, piece in enumerate(pieces)}
    tokenizer = Tokenizer(models.BPE(vocab, [("▁", "a"), ("▁", "b")], byte_fallback=True))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.add_special_tokens(["<s>", AddedToken("</s>", normalized=True, special=True)])
    tokenizer.add_tokens(["<think>", "</think>", "plainword"])
    return TokenizersBackend(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def model_text(tokenizer):
    """With embeddings padded past the last token, as Qwen's are."""
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        return ModelText(Path(folder), len(tokenizer) + 8, frozenset(), {})


@cache
def chat_reference():
    """SmolLM2's tokenizer with Qwen's and Llama's tags as tokens."""
    tokenizer = copy.deepcopy(smollm2_reference())
    tokenizer.add_tokens([AddedToken(tag, normalized=False) for tag in TAGS])
    tokenizer.add_tokens("<|python_tag|>", special_tokens=True)
    return tokenizer


@cache
def chat_text(style):
    """`chat_reference` with one of `TEMPLATES`."""
    tokenizer = copy.copy(chat_reference())
    tokenizer.chat_template = TEMPLATES[style]
    return model_text(tokenizer)


def chat_encode(text):
    return chat_reference().encode(text, add_special_tokens=False)
