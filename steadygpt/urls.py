"""Redacting a URL's password and its query, which may hold an access token, from everything printed or saved."""

import hashlib
import json
import re
from typing import Any

# Any scheme except hf:, where ? and @ have other meanings. One slash is enough, because Path() collapses two. A URL's
# path may contain spaces. A quotation mark or a question mark at the end belongs to the surrounding text.
URL = re.compile(r"""\b(?!hf:)[a-zA-Z][a-zA-Z\d]{1,9}:/(?:[^?\n]*\?)?\S*[^\s"'?]""")
# user:password@ or token@, but not host:port/@name
LOGIN = re.compile(r"(?:(?<=://)|(?<=:/)(?!/))(?:[^/:\s]*:(?!\d+[/?])\S*|[^/?\s]*)@")
MARK = "?redacted-"


def redact(value: Any) -> Any:
    """Redact every URL in a string, or in nested dicts and lists."""
    if isinstance(value, dict):
        return {key: redact(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [redact(item) for item in value]
    return URL.sub(lambda match: redact_url(match[0]), value) if isinstance(value, str) else value


def redact_url(url: str) -> str:
    """A short hash replaces the secrets. It tells such URLs apart, and lets a resume find the downloaded file."""
    public = re.split("[?#]", LOGIN.sub("", url))[0]
    if url == public or url.startswith(public + MARK):
        return url
    return public + MARK + download_id(url)


def download_id(url: str, checksum: str = "") -> str:
    """A short hash that is the same for a URL and for its redacted form. It names cached downloads, so it must never
    change."""
    if MARK in url:
        return re.sub(r"\W", "", url.partition(MARK)[2])
    return hashlib.sha256(json.dumps([url, checksum]).encode()).hexdigest()[:12]
