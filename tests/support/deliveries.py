"""An output whose captions a test chooses."""

import os

import pyarrow as pa
import pyarrow.parquet as pq

from ray_caption.artifacts.caption_output import open_output

NASTY = """<b>a "ball"</b> & ]]> it's ../../ é猫"""
CAPTIONS = {"0.jpg": NASTY, "1.jpg": "a woman on the sand", "2.jpg": "a man on the grass"}
CONFIDENCES = {"0.jpg": 0.9, "1.jpg": 0.6, "2.jpg": None}


def set_captions(output, captions, confidences=CONFIDENCES):
    table, _ = open_output(output)
    for part in table.parts():
        rows = pq.read_table(part).to_pylist()
        for row in rows:
            name = os.path.basename(row["uri"])
            row |= {"caption": captions.get(name, row["caption"]), "confidence": confidences.get(name)}
        table.write_part(part, pa.Table.from_pylist(rows, table.schema))
