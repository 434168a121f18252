import copy
import random
import weakref
from itertools import product

import pytest
import transformers
from tokenizers import AddedToken, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers

import packing
from packing.models import encoder
from packing.models.encoder import Encoder, first_token

PIECES = ["the", "cat", "It's", "12", "3456", ".", ",", ")", "--", "_x", "é", "e\u0301", "привет", "你好", "😀"]
PIECES += ["<|im_end|>", "<|endoftext|>", "<s>", "\n", "\n\n", "\t", "\r\n", "\xa0"]


def texts(number=300):
    chance = random.Random(0)
    gaps = [" "] * 6 + ["", "", "  ", "    "]
    return ["".join(chance.choice(gaps) + chance.choice(PIECES) for _ in range(n % 150)) for n in range(number)]


def sentencepiece(split=True, scheme="first"):
    """As Llama 2's and Mistral's: no rule keeps words apart, but the vocabulary was learnt with one if `split`."""
    own = Tokenizer(models.BPE(unk_token="<unk>", fuse_unk=True))
    own.pre_tokenizer = pre_tokenizers.Metaspace(split=split)
    own.train_from_iterator(texts(), trainers.BpeTrainer(vocab_size=300, special_tokens=["<unk>", "<s>"]))
    own.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=own)


def goes_by_word(tokenizer, texts):
    """Either way, the tokens and their places must be the tokenizer's own."""
    encode, wanted = Encoder(tokenizer), tokenizer(texts, add_special_tokens=False).encodings
    for _ in range(2):
        found = encode(texts)
        assert [ids for ids, _ in found] == [each.ids for each in wanted]
        places = [list(map(own.token_to_chars, range(len(ids)))) for ids, own in found]
        assert places == [each.offsets for each in wanted]
    for text, own, whole in list(zip(texts, found, wanted, strict=True))[:40]:
        for at, wholly in product(range(len(text) + 1), (False, True)):
            assert first_token(own, at, wholly=wholly) == first_token((whole.ids, whole), at, wholly=wholly)
    return type(found[0][1]) is not type(wanted[0])


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M", "distilbert/distilgpt2", "EleutherAI/pythia-70m"])
def test_words_give_the_tokens_of_the_whole_text(name):
    assert goes_by_word(transformers.AutoTokenizer.from_pretrained(name), texts())


@pytest.mark.parametrize("scheme", ["first", "always", "never"])
def test_also_where_the_start_of_a_text_is_special(scheme):
    assert goes_by_word(sentencepiece(scheme=scheme), texts())


def test_also_with_trimmed_places_and_a_token_that_takes_the_space_before_it(tokenizer):
    own = copy.deepcopy(tokenizer)
    own.add_tokens([AddedToken("<s>", lstrip=True)])
    own.backend_tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    own.backend_tokenizer.post_processor = processors.ByteLevel(add_prefix_space=True, trim_offsets=True)
    assert goes_by_word(own, texts())
    inventing = pre_tokenizers.ByteLevel(add_prefix_space=True)
    own.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(), inventing])
    assert not goes_by_word(own, texts())


def test_its_words_are_freed_without_the_garbage_collector(tokenizer):
    own = Encoder(tokenizer)
    own(texts())
    assert own._remembered
    alive = weakref.ref(own)
    del own
    assert alive() is None


def test_also_when_it_has_to_forget(tokenizer, monkeypatch):
    monkeypatch.setattr(encoder, "_MOST_TOKENS", 10)
    assert goes_by_word(tokenizer, texts())


def test_a_tokenizer_that_looks_beyond_a_word_gets_whole_texts(tokenizer):
    assert not goes_by_word(sentencepiece(split=False), texts())
    for token in ("the cat", AddedToken("<s>", rstrip=True)):
        own = copy.deepcopy(tokenizer)
        own.add_tokens([token])
        assert not goes_by_word(own, texts())
    own = sentencepiece()
    own.backend_tokenizer.normalizer = normalizers.Prepend("▁")
    assert not goes_by_word(own, texts())
    own = sentencepiece()
    own.backend_tokenizer.pre_tokenizer = pre_tokenizers.FixedLength(5)
    assert not goes_by_word(own, texts()[::-1])


@pytest.mark.filterwarnings("ignore::packing.PackingWarning")
def test_labels_do_not_depend_on_the_size_of_the_file(tokenizer):
    pairs = [{"prompt": a, "completion": b} for a, b in zip(texts()[1:150], texts()[151:], strict=True)]
    for chat in (False, True):
        singly = [packing.tokenize([pair], tokenizer, chat=chat)[0] for pair in pairs[::10]]
        assert packing.tokenize(pairs, tokenizer, chat=chat)[::10] == singly
