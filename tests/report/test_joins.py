import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from ray_caption import export
from tests.support import local
from tests.support.scenes import write_photos


class Numbered:
    uses_gpu = False

    def __init__(self, device):
        self.count = 0

    def __call__(self, images, prompts):
        self.count += len(images)
        return [f"photo {self.count - place}" for place in range(len(images))]


def test_columns_of_any_type_come_back_and_a_late_path_is_still_respelled(tmp_path, monkeypatch):
    write_photos(tmp_path / "photos", range(3))
    local.caption(tmp_path / "photos", tmp_path / "out", model=f"python:{__name__}:Numbered")
    captions = {name: row["caption"] for name, row in local.rows_by_name(tmp_path / "out").items()}
    names = ["2.jpg", "gone.jpg", "0.jpg", "1.JPG", "2.jpg", "1.jpg", "0.JPG"]
    own = {
        "path": [f"photos/{name}" for name in names],
        "half": np.arange(7, dtype=np.float16),
        "record": [{"a": 1, "A": 2}] * 7,
        "time": pa.array(range(7), pa.timestamp("ns", "Europe/Paris")),
    }
    pq.write_table(pa.table(own), tmp_path / "own.parquet")
    monkeypatch.setattr("ray_caption.sources.list_formats._BATCH_ROWS", 2)
    export(tmp_path / "out", dest=tmp_path / "joined.parquet", join=tmp_path / "own.parquet")
    joined = pq.read_table(tmp_path / "joined.parquet")
    assert joined.select(list(own)) == pa.table(own)
    assert len(set(captions.values())) == 3
    assert joined["caption"].to_pylist() == [captions.get(name.partition(".")[0]) for name in names]
