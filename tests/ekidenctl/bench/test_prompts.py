import json
import string

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from ekiden.core.errors import EkidenError
from ekiden.core.request import token_array
from ekidenctl.bench.prompts import TextPrompts


def tokenizer_of(words):
    tokenizer = Tokenizer(models.WordLevel({word: id_ for id_, word in enumerate(["<s>", *words])}, "<s>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    return tokenizer


def test_text_leaves_room_for_the_bos_that_the_server_adds():
    tokenizer = tokenizer_of([letter * 4 for letter in string.ascii_lowercase])
    text = json.loads(TextPrompts(tokenizer, 1000).encode(token_array(range(500, 600))))
    assert len(tokenizer.encode(text)) == 100


def test_a_tokenizer_with_no_whole_words_is_refused():
    with pytest.raises(EkidenError, match="too few whole words"):
        TextPrompts(tokenizer_of(string.ascii_lowercase), 1000)
