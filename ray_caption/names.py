"""Encode a table of names with a backbone's text encoder. With only -o, this makes the bundled vectors.

python -m ray_caption.names -o vectors.safetensors [--backbone NAME] [--table names.tsv] [--scoring scoring.json]
"""

import argparse
import logging
import sys
from collections.abc import Sequence

from ray_caption.artifacts.backbone_files import fetch_backbone
from ray_caption.artifacts.name_list import BUNDLED_NAMES, SCORING_FILE, TABLE_FILE, Scoring
from ray_caption.captioners.own_names import build_names
from ray_caption.errors import RayCaptionError
from ray_caption.progress import counted, log
from ray_caption.storage import files


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-o", "--output", required=True)
    parser.add_argument("--backbone", default="google/siglip-base-patch16-224", help="a hub name or a folder")
    parser.add_argument("--table", default=str(BUNDLED_NAMES / TABLE_FILE))
    parser.add_argument("--scoring", default=str(BUNDLED_NAMES / SCORING_FILE), help="from benchmarks/fit_names.py")
    options = parser.parse_args(arguments)
    try:
        output, scoring = files.resolve_writable(options.output), Scoring.load(files.resolve(options.scoring))
        names = build_names(fetch_backbone(options.backbone).spec, files.resolve(options.table), scoring)
        files.write_bytes(output, names.to_bytes())
    except (RayCaptionError, OSError) as error:
        sys.exit(str(error))
    log.info("Wrote %s to %s", counted(len(names.names), "name"), output)


if __name__ == "__main__":
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    main()
