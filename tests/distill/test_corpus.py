from specformer_jax.distill.corpus import Corpus, CorpusCollector, Sequences


def rows(*texts):
    """Capitals are answer tokens."""
    return Sequences.of(([ord(c) for c in text], [c.isupper() for c in text]) for text in texts)


def as_letters(sequences):
    return ["".join(map(chr, tokens)) for tokens, _ in sequences]


def test_rows_come_back_as_they_went_in():
    sequences = rows("abC", "dEfG")
    assert as_letters(sequences) == ["abC", "dEfG"]
    assert sequences[-1][1].tolist() == [False, True, False, True]
    assert (len(sequences), sequences.answer_tokens) == (2, 3)
    assert (len(rows()), rows().answer_tokens) == (0, 0)


def test_the_digest_sees_tokens_masks_borders_and_the_split():
    corpora = [
        Corpus(rows("aBcD"), rows()),
        Corpus(rows("aBcE"), rows()),
        Corpus(rows("aB", "cD"), rows()),
        Corpus(rows("aB"), rows("cD")),
        Corpus(Sequences.of([(list(b"aBcD"), [False, True, True, True])]), rows()),
    ]
    assert len({corpus.digest for corpus in corpora}) == len(corpora)
    assert corpora[0].digest == Corpus(rows("aBcD"), rows()).digest


def test_repeats_and_validation_prompts_stay_out_of_training():
    builder = CorpusCollector()
    for shard in rows("heldOUT"), rows("hiA", "heldBmoreC", "hiAbyeD"), rows("hiE", "newF"):
        builder.add(shard)
    corpus = builder.build()
    assert as_letters(corpus.validation) == ["heldOUT"]
    assert as_letters(corpus.train) == ["hiA", "hiAbyeD", "newF"]
    assert builder.answer_tokens == corpus.train.answer_tokens == 4
