"""Finding or downloading a dataset's files, given a name, a path, a glob, a URL or a Hugging Face repository."""

import contextlib
import glob
import os
import re
import shutil
import sysconfig
import urllib.parse
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from steadygpt import urls
from steadygpt.atomic import MARKER, atomic_path, claim_folder, sha256
from steadygpt.cli import HOME, drop_auto, read_yaml
from steadygpt.data.hub import PASS_A_FILE, HubFiles
from steadygpt.errors import BadInput, notice
from steadygpt.keys import DataSettings, Natural

if TYPE_CHECKING:
    from requests import Response

TIMEOUT = 30  # seconds of silence from a server
WEB = ("http://", "https://")
HIDDEN = (".", "~$", "__macosx", "thumbs.db", "desktop.ini")  # the prefixes of file names to skip


@dataclass(frozen=True)
class DatasetFile(DataSettings):
    """The keys of a dataset.yaml."""

    source: str = ""  # a path, a glob or a URL
    sha256: str = ""  # the download's expected checksum
    bytes: Natural = 0  # the download's size, for a dry run


def read_dataset_yaml(name: str, data_dir: str) -> dict[str, Any]:
    """The keys in a named dataset's dataset.yaml. It is empty for any other dataset."""
    for folder in (Path(data_dir), HOME / "data"):
        if "://" not in name and (path := folder / name / "dataset.yaml").is_file():
            found = drop_auto(read_yaml(path, [DatasetFile]), [DatasetFile])
            if not found.get("source"):
                raise BadInput(f"{path} names no source. Add a line `source: PATH_OR_URL`.")
            return found
    return {}


def absolute_source(name: str, data_dir: str) -> str:
    """A local path made absolute, so that a run resumes from any folder. Names and URLs stay as they are."""
    if not name or "://" in name or (read_dataset_yaml(name, data_dir) and not Path(name).is_dir()):
        return name
    path = Path(name).expanduser()
    if not path.exists() and (Path(data_dir) / name).is_dir():
        path = Path(data_dir) / name  # as in nanoGPT, --dataset=NAME means data/NAME
    return os.path.abspath(path)


def file_name(dataset: str) -> str:
    """`my.v2.txt` for `notes/my.v2.txt`, and `notes` for `notes/*.txt`."""
    if dataset.startswith(WEB):
        dataset = urls.redact(dataset).partition("?")[0]
    parts = [part for part in re.split(r"[/\\]", dataset) if part and not re.search(r"[*?]", part)]
    return re.sub(r"[^\w.-]+", "_", (parts or [""])[-1].lstrip("."))


def short_name(dataset: str) -> str:
    """`my` for `notes/my.v2.txt`: names the run's folder and the prepared tokens' folder."""
    return file_name(dataset).partition(".")[0][:40] or "data"


def expand_glob(source: str) -> list[Path]:
    source = source.replace("{stdlib}", glob.escape(sysconfig.get_path("stdlib")))
    if os.path.exists(source):
        return [Path(source)]
    # For `a.txt/**`, some versions of Python return `a.txt/`, which doesn't exist.
    return [Path(match) for match in sorted(glob.glob(source, recursive=True)) if os.path.lexists(match)]


def dataset_folder(asked: Mapping[str, Any]) -> Path | None:
    """The folder of the dataset that a command names, if it is on this disk."""
    if not asked.get("dataset") or "://" in asked["dataset"]:
        return None
    data_dir = asked.get("data_dir", DataSettings.data_dir)
    path = Path(data_dir, absolute_source(asked["dataset"], data_dir))
    return path if path.is_dir() else path.parent


def source_of(name: str, data_dir: str) -> tuple[str, str]:
    """A path, a glob or a URL, and the SHA-256 that a named dataset expects of it."""
    named = read_dataset_yaml(name, data_dir)
    source = named.get("source", name)
    if named and "://" not in source and "{" not in source:  # a path is relative to the dataset's own folder
        source = str(Path(data_dir) / name / source)
    return source, named.get("sha256", "")


def is_read_as_data(folder: Path, settings: DataSettings) -> bool:
    names = [absolute_source(name, settings.data_dir) for name in (settings.dataset, settings.val_dataset) if name]
    found = [path for name in names for path in expand_glob(source_of(name, settings.data_dir)[0])]
    return any(folder.resolve().is_relative_to(path.resolve()) for path in found)


def find_files(key: str, settings: DataSettings, skipped: list[Path], commits: dict[str, str]) -> list[Path]:
    """`key` is dataset or val_dataset. Hidden files are added to `skipped`. For `commits`, see HubFiles."""
    if not getattr(settings, key):
        return []
    source, checksum = source_of(getattr(settings, key), settings.data_dir)
    if source.startswith(WEB):
        return [download(source, Path(settings.data_dir, "prepared"), checksum)]
    if source.startswith("hf://"):
        remote = HubFiles(source, commits)
        source = os.path.join(glob.escape(str(remote.fetch())), remote.pattern)
        skipped = []  # don't report the hub's own dot files
    found = expand_glob(source)
    if not found:
        names = ", ".join(sorted(path.parent.name for path in (HOME / "data").glob("*/dataset.yaml")))
        raise BadInput(
            f"Nothing is at {source}. If it has moved, say where with --{key}=NEW, and name the run with --out_dir. "
            f"A dataset is a file, folder, glob or URL, or one of these names: {names}."
        )
    files = list(dict.fromkeys(file for match in found for file in walk(match, skipped, set())))
    if not files and (found[0] / MARKER).exists():
        raise BadInput(
            f"{found[0]} is a folder that steadygpt writes in, so it isn't read as data. "
            f"Move the text out of it, or move steadygpt's files out, {MARKER} too."
        )
    if not files:
        raise BadInput(f"{source} holds no files to read. Pass a file of text, or a folder of them.")
    return files


def walk(path: Path, skipped: list[Path], seen: set[Path]) -> list[Path]:
    """It skips hidden files, devices, circular links, and folders that steadygpt writes in."""
    if path.is_file():
        return [path]
    if (path / MARKER).exists() or not path.is_dir() or path.resolve() in seen:
        skipped.append(path)
        return []
    seen.add(path.resolve())
    files = []
    for child in sorted(path.iterdir()):
        if child.name.lower().startswith(HIDDEN):
            skipped.append(child)
        else:
            files += walk(child, skipped, seen)
    return files


def url_name(url: str) -> str:
    return re.sub(r"[^\w.-]", "_", urllib.parse.urlsplit(urls.redact(url)).path.rpartition("/")[2])[-80:]


@contextlib.contextmanager
def open_url(url: str, method: str) -> Iterator["Response"]:
    import requests
    import urllib3

    if urls.MARK in url:
        raise BadInput(
            f"{url} was saved without its query or password, and its download isn't here. "
            "Pass the whole URL again, as --dataset or --val_dataset."
        )
    headers = {"Accept-Encoding": "identity"}  # get the file's own bytes, so that the checksum matches
    try:
        with requests.request(method, url, headers=headers, stream=True, timeout=TIMEOUT) as response:
            if not response.ok:
                raise BadInput(f"Can't download {url} (HTTP {response.status_code} {response.reason}). {PASS_A_FILE}")
            yield response
    except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
        # The error's own text may quote a part of the URL, and so a secret.
        raise BadInput(f"Can't download {url} ({type(error).__name__}). {PASS_A_FILE}") from None


def download_path(url: str, cache: Path, checksum: str) -> Path:
    return cache / "downloads" / f"{urls.download_id(url, checksum)}-{url_name(url)}"


def download(url: str, cache: Path, checksum: str) -> Path:
    path = download_path(url, cache, checksum)
    if path.exists():
        return path
    claim_folder(cache, "data_dir")
    path.parent.mkdir(exist_ok=True)
    with atomic_path(path) as temporary:
        if temporary:
            notice(f"downloading {url}")
            with open_url(url, "GET") as response, temporary.open("wb") as file:
                shutil.copyfileobj(response.raw, file)
            if checksum and sha256(temporary) != checksum:
                raise BadInput(f"The SHA-256 of {url} is not the one that its dataset.yaml states. {PASS_A_FILE}")
    return path
