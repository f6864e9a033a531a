"""SmolLM2's tokenizer, loaded once, and small tokenizers with other models' habits."""

import copy
import tempfile
from functools import cache
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoTokenizer, TokenizersBackend

from ekiden.models.source import fetch
from router.text.conversation import Conversation, Message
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


@cache
def byte_reference(*, tags=True):
    """A token for each byte and a few for markup, which loads in no time. With no `tags`, those are text."""
    merges = [("<", "/"), (">", "Ċ"), ("Ċ", "Ċ"), ("}", "}"), ('"', "}"), ("{", '"'), ('"', ":"), ("Ċ", "</")]
    pieces = [*sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({piece: id_ for id_, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<|im_end|>", "<|im_start|>", *["<|python_tag|>"] * tags])
    tokenizer.add_tokens(TAGS * tags)
    return TokenizersBackend(tokenizer_object=tokenizer, eos_token="<|im_end|>")


@cache
def byte_text(style, *, tags=True):
    tokenizer = copy.copy(byte_reference(tags=tags))
    tokenizer.chat_template = TEMPLATES[style]
    return model_text(tokenizer)


def chat_encode(text):
    return chat_reference().encode(text, add_special_tokens=False)


def ask(question="Hi", **fields):
    return Conversation([Message("user", question)], **fields)


def read_reply(parser, tokens):
    """The reasoning, the content, and each call's name and arguments."""
    texts, calls = {"reasoning": "", "content": ""}, []
    for kind, text in [piece for token in tokens for piece in parser.push(token)] + parser.finish():
        assert text.encode()
        if kind == "call":
            calls.append((text, ""))
        elif kind == "arguments":
            calls[-1] = (calls[-1][0], calls[-1][1] + text)
        else:
            texts[kind] += text
    return texts["reasoning"], texts["content"], calls
