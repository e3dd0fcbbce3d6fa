"""The two kinds of durable store, each with the faults that can befall it."""

import json
import os
import shutil
import signal
import uuid
from contextlib import contextmanager

import fsspec
import httpx
from botocore.auth import S3SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials

from tests.support.processes import Process, free_ports, wait_until


class FolderStore:
    def __init__(self, folder):
        self.url = str(folder / "store")
        self.fs, self.root = fsspec.url_to_fs(self.url)

    def files(self):
        return sorted(self.fs.find(self.root))

    @contextmanager
    def hung(self, file):
        """Opening a pipe blocks, as any call does on a network file system that has hung."""
        data = self.fs.cat_file(file)
        self.fs.rm_file(file)
        os.mkfifo(file)
        try:
            yield
        finally:
            os.close(os.open(file, os.O_RDWR))
            self.fs.rm_file(file)
            self.fs.pipe_file(file, data)

    def vanish(self):
        shutil.rmtree(self.root)


class Minio(Process):
    """An S3-compatible server. `variables` lead a client to it."""

    def __init__(self, program):
        self.port = free_ports()
        self.endpoint = f"http://127.0.0.1:{self.port}"
        login = {"MINIO_ROOT_USER": "tester", "MINIO_ROOT_PASSWORD": "password"}
        quiet = {"MINIO_BROWSER": "off", "MINIO_UPDATE": "off"}
        flags = ("server", "data", "--address", f"127.0.0.1:{self.port}", "--certs-dir", "certs")
        super().__init__(*flags, program=program, **login, **quiet)
        self.variables = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": "tester",
            "AWS_SECRET_ACCESS_KEY": "password",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        self.wait_for("API:")
        ready = f"{self.endpoint}/minio/health/cluster"
        wait_until(lambda: httpx.get(ready, trust_env=False).is_success, "MinIO")


class BucketStore(FolderStore):
    """A prefix in a new bucket. The server's variables must be set."""

    def __init__(self, server):
        self.server = server
        self.bucket = uuid.uuid4().hex
        self.url = f"s3://{self.bucket}/some/prefix"
        options = {"use_listings_cache": False, "skip_instance_cache": True}
        self.fs, self.root = fsspec.url_to_fs(self.url, **options)
        self.fs.mkdir(self.bucket)

    @contextmanager
    def hung(self, file):
        self.server.popen.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.server.popen.send_signal(signal.SIGCONT)

    def limit(self, size):
        """Give the bucket a quota, by MinIO's admin API."""
        url = f"{self.server.endpoint}/minio/admin/v3/set-bucket-quota?bucket={self.bucket}"
        body = json.dumps({"quota": size, "size": size, "quotatype": "hard"}).encode()
        request = AWSRequest("PUT", url, data=body)
        S3SigV4Auth(Credentials("tester", "password"), "s3", "us-east-1").add_auth(request)
        reply = httpx.put(url, content=body, headers=dict(request.headers), trust_env=False)
        reply.raise_for_status()

    def vanish(self):
        for file in self.files():
            self.fs.rm_file(file)
        self.fs.rmdir(self.bucket)
