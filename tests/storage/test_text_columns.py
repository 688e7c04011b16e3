import numpy as np
import pyarrow as pa

from ray_caption.storage.text_columns import text_hashes


def test_a_hash_depends_on_all_of_its_own_text_and_on_nothing_else():
    texts = [
        "",
        " ",
        "é",
        *("a" * place + "b" + "a" * (size - place) for size in range(26) for place in range(size + 1)),
    ]
    together = text_hashes(pa.chunked_array([["left out"], texts[:9], texts[9:]]).slice(1))
    assert together.tolist() == [text_hashes(pa.chunked_array([[text]]))[0] for text in texts]
    assert len(set(together)) == len(texts)


def test_similar_names_fill_the_buckets_evenly():
    hashes = text_hashes(pa.chunked_array([[f"s3://photos/{number}/original.jpg" for number in range(64_000)]]))
    for buckets in (hashes % 64, hashes >> 58):
        assert np.abs(np.bincount(buckets.astype(int)) - 1000).max() < 150
