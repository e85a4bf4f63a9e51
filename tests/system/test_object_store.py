"""Files on S3, which is played by moto on loopback."""

import json
import uuid

import pytest
from mlflow import MlflowClient

import tempreg
from tests.lifecycle.support import generate_stream, run_cli, update_model
from tests.system.servers import object_store

pytestmark = pytest.mark.system

FRAME = generate_stream(row_count=45)


@pytest.fixture(scope="module")
def endpoint():
    with object_store() as url:
        yield url


@pytest.fixture
def bucket(endpoint, registry, monkeypatch):
    """The bucket that holds the files of the model m."""
    for name, value in {
        "MLFLOW_S3_ENDPOINT_URL": endpoint,
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_ACCESS_KEY_ID": "dummy",
        "AWS_SECRET_ACCESS_KEY": "dummy",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_CONFIG_FILE": str(registry / "none"),
        "AWS_SHARED_CREDENTIALS_FILE": str(registry / "none"),
        "NO_PROXY": "127.0.0.1",
    }.items():
        monkeypatch.setenv(name, value)
    s3 = pytest.importorskip("boto3").Session().resource("s3", endpoint_url=endpoint)
    bucket = s3.create_bucket(Bucket=uuid.uuid4().hex)
    MlflowClient().create_experiment("tempreg-m", f"s3://{bucket.name}/m")
    update_model(FRAME, until=3, size=2, id="key")
    return bucket


def deny(bucket, action):
    rule = {"Effect": "Deny", "Principal": "*", "Action": action}
    rule["Resource"] = f"arn:aws:s3:::{bucket.name}/*"
    bucket.Policy().put(Policy=json.dumps({"Version": "2012-10-17", "Statement": [rule]}))


def prefix(name, version):
    return MlflowClient().get_model_version_download_uri(name, str(version)).split("/", 3)[3]


def test_a_denied_deletion_gives_no_receipt_and_a_rerun_finishes_it(bucket, capsys, registry):
    doomed = (prefix("m", 1), prefix("m_heads", 1), prefix("m_data", 1))
    (registry / "ids.txt").write_text("s0-m2-r1\n")
    deny(bucket, "s3:DeleteObject")
    for _ in range(2):
        code, out, err = run_cli(capsys, "forget m --ids ids.txt --yes")
        assert (code, out) == (1, "")
        assert f"not complete: s3://{bucket.name}/{doomed[0]} still holds" in err
    assert not [file for file in bucket.objects.all() if file.key.endswith("receipt.json")]
    bucket.Policy().delete()
    code, out, _ = run_cli(capsys, "forget m --ids ids.txt --yes")
    assert (code, "Erased on" in out) == (0, True)
    assert not [file for file in bucket.objects.all() if file.key.startswith(doomed)]
    assert tempreg.verify("m").ok


def test_a_missing_file_is_damage_and_does_not_block_the_next_update(bucket):
    bucket.Object(f"{prefix('m', 1)}/manifest.json").delete()
    assert tempreg.verify("m").faults == ("m version 1: manifest.json is missing or damaged.",)
    assert update_model(FRAME, until=4, size=2).ok


def test_storage_errors_keep_their_cause_and_are_not_damage(bucket):
    deny(bucket, "s3:PutObject")
    with pytest.raises(tempreg.TempregError, match=r"Failed to upload.*(403|AccessDenied)"):
        update_model(FRAME, until=4, size=2)
    deny(bucket, "s3:GetObject")
    with pytest.raises(tempreg.TempregError, match=r"Stopped.*(403|AccessDenied)"):
        tempreg.verify("m")
    bucket.Policy().delete()
    bucket.objects.all().delete()
    bucket.delete()
    with pytest.raises(tempreg.TempregError, match=r"Stopped.*bucket does not exist"):
        tempreg.verify("m")
