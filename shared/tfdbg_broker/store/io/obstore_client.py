"""Reads an object store through obstore's synchronous API, which does not work after a fork."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import numpy as np

from tfdbg_broker.common.tensors import Array
from tfdbg_broker.errors import UserError

# With obstore's defaults, a mistyped endpoint takes minutes to fail.
_RETRY_CONFIG = {"max_retries": 4, "retry_timeout": timedelta(seconds=15)}
# obstore caches credentials for this long regardless of their real expiry, which only botocore knows.
# botocore renews them at least a minute before they expire, and querying it is cheap.
_CREDENTIAL_TTL = timedelta(seconds=30)


class ObstoreClient:
    """A connection to the store at `url`. `options` are passed to `obstore.store.from_url`."""

    def __init__(self, url: str, options: dict[str, Any] | None) -> None:
        self._url = url
        with self._translate_errors():
            from obstore.store import from_url

            options = {"retry_config": _RETRY_CONFIG} | (options or {})
            is_s3 = url.startswith(("s3://", "s3a://"))
            self._store = from_url(url, **(build_s3_options(options) if is_s3 else options))

    def read_range(self, key: str, start: int, stop: int) -> Array | None:
        """Return bytes `start` to `stop` of `key`, as `StorageBackend.read` does."""
        with self._translate_errors():
            try:
                data = self._store.get_range(key, start=start, end=stop)
            except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
                return None
            except Exception as error:
                # A range that starts past the end of an object is an error, whereas a file returns no bytes.
                if "416 Range Not Satisfiable" not in str(error):
                    raise
                return np.empty(0, np.uint8)
        return np.frombuffer(memoryview(data), np.uint8)

    def list_directories(self, key: str) -> list[str]:
        """Return the names of the common prefixes directly under `key`."""
        with self._translate_errors():
            prefixes = self._store.list_with_delimiter(key)["common_prefixes"]
        return [prefix.rstrip("/").rpartition("/")[2] for prefix in prefixes]

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except ImportError:
            raise UserError(f"reading {self._url} needs an extra: pip install 'tfdbg-broker[s3]'") from None
        except Exception as error:  # the errors of obstore and of credential providers have no common base
            text = str(error).partition("Debug source:")[0]
            cause = " ".join(re.sub(r"<[^<>]*>", " ", text).split())[:400] or type(error).__name__
            raise UserError(f"cannot read {self._url}: {cause}") from error


def build_s3_options(options: dict[str, Any]) -> dict[str, Any]:
    """Return `options` plus what AWS's own tools support and obstore does not: profiles and plain HTTP."""
    environment = {name: value for name, value in os.environ.items() if name.startswith("AWS_")}
    merged = environment | options | options.get("config", {})
    settings = {name.lower().removeprefix("aws_"): value for name, value in merged.items()}
    endpoints = [str(value) for name, value in settings.items() if name.startswith("endpoint")]
    is_public = str(settings.get("skip_signature")).lower() in ("true", "1")
    if not is_public and not settings.keys() & {"access_key_id", "credential_provider"}:
        import boto3
        from obstore.auth.boto3 import Boto3CredentialProvider

        session = boto3.Session()
        if session.get_credentials() is None:
            raise UserError(
                "no AWS credentials were found: set AWS_PROFILE, or AWS_ACCESS_KEY_ID and "
                "AWS_SECRET_ACCESS_KEY, or AWS_SKIP_SIGNATURE=true for a public bucket"
            )
        options = options | {"credential_provider": Boto3CredentialProvider(session, ttl=_CREDENTIAL_TTL)}
        if not endpoints and not (url := session.client("s3").meta.endpoint_url).endswith(".amazonaws.com"):
            endpoints, options = [url], options | {"endpoint": url}
    if any(endpoint.startswith("http://") for endpoint in endpoints):
        options = options | {"client_options": {"allow_http": True} | options.get("client_options", {})}
    return options
