"""Creates a bucket for each file in infra/policies, and gives it that policy. It waits for the server to start."""

import json
from contextlib import suppress
from pathlib import Path

import boto3
from botocore.config import Config

s3 = boto3.client("s3", config=Config(retries={"mode": "standard", "max_attempts": 12}))
for file in sorted((Path(__file__).parents[1] / "policies").glob("*.json")):
    with suppress(s3.exceptions.BucketAlreadyOwnedByYou, s3.exceptions.BucketAlreadyExists):
        s3.create_bucket(Bucket=file.stem)
    policy = json.loads(file.read_text())
    # SeaweedFS 4.18 reads principals only as a bare list. It takes a listing's prefix for part of the resource, and
    # the bucket for the resource of a batch of deletions.
    whole = [f"arn:aws:s3:::{file.stem}", f"arn:aws:s3:::{file.stem}/*"]
    for statement in policy["Statement"]:
        statement["Principal"] = statement["Principal"]["AWS"]
        if statement["Action"] in (["s3:ListBucket"], ["s3:DeleteObject"]) and statement["Resource"][0] in whole:
            statement["Resource"] = whole
    s3.put_bucket_policy(Bucket=file.stem, Policy=json.dumps(policy))
