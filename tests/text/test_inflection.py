import pytest

from ray_caption.text.inflection import indefinite_article, regular_plural

PHRASES = (
    "a frog, an owl, an hourglass, a house, a ukulele, an umbrella, a unicycle, an unidentified bird, an urn, "
    "a utility knife, a eucalyptus tree, a ewe, a one-way sign, an onion, an SUV, a USB cable, an X-ray, an x-ray, "
    "an HDMI cable, an MP3 player, a UFO, a SIM card, a LEGO set, a t-shirt, an e-reader, an 8-ball, a 3D printer, "
    "an 18-wheeler, an éclair, an Eames chair, a Maine Coon, an iPhone"
)


@pytest.mark.parametrize("phrase", PHRASES.split(", "))
def test_the_article_follows_the_sound(phrase):
    article, name = phrase.split(" ", 1)
    assert indefinite_article(name) == article


def test_regular_plurals():
    names = ["mural", "thermos", "pouch", "peony", "alley", "SUV"]
    assert list(map(regular_plural, names)) == ["murals", "thermoses", "pouches", "peonies", "alleys", "SUVs"]
