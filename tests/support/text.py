"""SmolLM2's tokenizer, loaded once, and small tokenizers with other models' habits."""

from functools import cache

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoTokenizer, TokenizersBackend

from ekiden.models.source import fetch
from router.text.model_text import ModelText

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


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
    return ModelText(tokenizer, len(tokenizer) + 8, frozenset())
