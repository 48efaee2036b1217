"""From partitioned Parquet in an object store to a judged model in it."""

import io

import pyarrow.csv
import pyarrow.parquet
import pytest

from tests import planted
from tests.clusters import DaskCluster, after_steps
from tests.rows import fit
from tests.s3 import s3  # noqa: F401

pytest.importorskip("distributed")


def put_lake(bucket, name, seeds):
    for seed in seeds:
        file, text = io.BytesIO(), planted.log(2000, seed).encode()
        pyarrow.parquet.write_table(pyarrow.csv.read_csv(io.BytesIO(text)), file, 500)
        bucket.put(f"{name}/day={seed}/part-0.parquet", file.getvalue())
    return f"{bucket.url}/{name}"


def test_a_killed_worker_changes_nothing(ctrlr, s3, tmp_path_factory, few_rounds, caplog):  # noqa: F811
    train, test = put_lake(s3, "train", (1, 2, 3)), put_lake(s3, "test", (4, 5))
    with DaskCluster(tmp_path_factory.mktemp("dask"), workers=2) as cluster:
        given = {"label": "click", "scheduler": cluster.address, "shards": 4, "epochs": 2}
        judging = "eval", f"{s3.url}/m", test, "--json"
        fit(train, **given, output=f"{s3.url}/m")
        unbroken, figures = s3.get("m"), ctrlr(*judging, "--scheduler", cluster.address).json

        killing = after_steps(3, lambda: cluster.kill(cluster.workers[0]))
        fit(train, **given, output=f"{s3.url}/m", progress=killing)
        assert "lost the worker" in caplog.text
        assert s3.get("m") == unbroken
        assert ctrlr(*judging, "--scheduler", cluster.address).json == figures
    assert ctrlr(*judging).json == figures
    assert figures["rows"] == 4000 and figures["auc"] > 0.8
