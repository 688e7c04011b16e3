"""What the manual's test types besides the manual's own commands, and what it cannot type."""

import shlex

NOT_RUN = {
    "ray-caption review": "It serves a page until it is stopped. tests/report/test_review.py runs it.",
    "pip install": "It needs a package index. CI installs the package itself.",
    "make": "It installs the package, or runs these very tests.",
    "docker": "It needs Docker and a registry.",
    "kubectl": "It needs Kubernetes. tests/test_cluster_files.py checks the files.",
    "aws": "It needs an AWS account.",
    "ray up": "It needs an AWS account.",
    "ray dashboard": "It needs an AWS account.",
    "ray down": "It needs an AWS account.",
    "eval $(python cluster/local.py start)": "The test starts that script's nodes itself, once for all pages.",
    "python cluster/local.py stop": "The test stops its own nodes.",
    'python -c rows = pandas.read_parquet("WORKDIR/': "Its path is a placeholder.",
}
"""By how a command begins, the reason."""

SET_UP = [
    "prepare captions.csv --images photos --output work --config tiny.yaml --overwrite --verbose",
    "extract work --backbone timm/resnet50.a1_in1k --precision float32 --retry-failed --config tiny.yaml --verbose",
    "topics work --config tiny.yaml --set folds=2 --verbose",
    "train work --name default --workers 1 --precision float32 --overwrite --config tiny.yaml --verbose",
    "caption photos --output captions --model work/runs/default/model --verbose",
]
"""These make the work folder, the model and the output that the pages take for granted."""

ADDED_FLAGS = {
    "ray-caption caption photos -o named --names names.txt": "--model namer",
    "ray-caption tune work --config jobs/tune-gate-attention.yaml": "--name tune --set seed=1 --overwrite --verbose",
    "ray-caption caption photos -o captions --model python:colour_captioner:Colours": "--workers 1",
}
"""These ride on one of the manual's commands, since a job of their own on Ray would take many seconds.
The tiny starter has no text encoder, so `--names` gets a model that has one."""

# Each line is a command, its exit status, and a pattern that it must print. The lines of a group share a folder.
OTHER_FLAGS = {
    "caption": [
        ("caption --config tiny.yaml -o out --json", 0, '"listed": 7'),
        ("caption photos -o out --limit 9 --json", 0, '"planned": 2'),
        ("caption photos -o out --limit 9 --beam-size 1", 2, "--upgrade"),
        ("caption photos -o out --limit 9 --beam-size 1 --upgrade --json", 0, '"succeeded": 9'),
        ("caption photos -o out --sample 5 --overwrite --precision float32 --json", 0, '"succeeded": 5'),
        ("caption photos -o out --exclude [1-9]* --retry-failed --show 1", 0, r"(?m)\A\S+\.jpg .*\n(?!\S+\.jpg )"),
    ],
    "moves": [
        ("caption flickr8k -o out --json", 0, '"succeeded": 40'),
        ("mv flickr8k moved", None, None),
        ("caption moved -o out --moved-from flickr8k --json", 0, '"planned": 0'),
        ("rm moved/Flicker8k_Dataset/100.jpg", None, None),
        ("caption moved -o out --prune --json", 0, '"pruned": 1'),
    ],
    "urls": [
        ("caption urls.csv -o out --image-column url --allow-private-urls --json", 0, '"succeeded": 3'),
        (
            "export out --format webdataset --dest set --min-confidence 0 --allow-private-urls --keep-noai --verbose",
            0,
            "Exported 3 rows",
        ),
    ],
    "export": [
        ("export captions --since 1", 0, "Exported 0 rows"),
        ("export captions --search zebra", 0, "Exported 0 rows"),
        ("export captions --join unusual.csv --image-column shot -o joined.csv", 0, "Exported 60 rows"),
        ("export captions --format xmp --short-names --min-confidence 0 -o sidecars", 0, "Exported 63 rows"),
        ("cp sidecars/1.xmp mine.csv", None, None),
        ("export captions -o mine.csv", 2, "--overwrite"),
        ("export captions -o mine.csv --overwrite", 0, "Exported 63 rows"),
    ],
    "corrections": [
        ("review captions --report --error-rate 0.2 --verbose", 0, "Nothing has been judged"),
        ("review captions --against other-captions --json", 0, '"differing": 0'),
        ("review captions --port 70000 --allow-private-urls", 2, "Choose another --port"),
        ("correct captions stories.csv --image-column shot --caption-column story --verbose", 0, "Corrected [1-9]"),
        ("correct captions corrections.csv --undo --json", 0, '"undone": [1-9]'),
    ],
    "finding": [
        ("caption photos -o out --limit 3 --set embeddings=true", 0, ""),
        ("search out --like photos/0.jpg --json --output a.html --overwrite --allow-private-urls", 0, '"score"'),
        ("search out zebra --verbose", 0, "Nothing was found"),
        ("duplicates captions --output a.csv --overwrite --allow-private-urls --verbose", 0, r"in \d+ group"),
    ],
    "explain": [
        ("cp photos/1.jpg page.html", None, None),
        ("explain photos/1.jpg --output page.html --topics tags.csv --set beam_size=1", 2, "--overwrite"),
        ("explain photos/1.jpg -o page.html --topics tags.csv --set beam_size=1 --overwrite --verbose", 0, "1 photo"),
    ],
    "work folders": [
        ("extract work --workers 1 --set batch_size=8", 0, "60 there already"),
        ("prepare unusual.csv -o other --image-column shot --caption-column story", 0, "60 images"),
        ("evaluate captions unusual.csv --image-column shot --caption-column story --json --verbose", 0, '"CIDEr"'),
        # CoreNLP is a download of 400 MB, so this goes only as far as the search for it.
        ("evaluate captions work --spice --corenlp nowhere", 2, "SPICE needs .* nowhere lacks"),
        ("analyse work --json --verbose", 0, '"gate_by_word"'),
        ("status captions --json --verbose", 0, '"complete": true'),
    ],
    "job files": [
        ("run JOB.yaml --json --verbose", 0, '"succeeded": 63'),
        ("check JOB.yaml --set caption.input=nowhere --verbose", 2, "nowhere does not exist"),
    ],
    "jobs": [
        ("submit jobs/caption-s3.yaml --set caption.output=s3://results/stopped --no-wait --verbose", 0, r"^\S+\n"),
        ("jobs stop $ID --address http://127.0.0.1:8265", 0, "is stopping|had already ended"),
        ("jobs logs $ID --follow --address http://127.0.0.1:8265", 0, ""),
        ("jobs list --address http://127.0.0.1:8265", 0, "$ID +(stopped|succeeded)"),
    ],
}
"""The flags and commands that no page has an example of. `$ID` is what `submit` printed."""


def runnable(section):
    """The steps of a section of the manual, as the test types them."""
    steps = [words for words in section.steps if not " ".join(words).startswith(tuple(NOT_RUN))]
    return [words + shlex.split(ADDED_FLAGS.get(" ".join(words), "")) for words in steps]
