"""Downloading from the Hugging Face hub, and failing with advice."""

import contextlib
import glob
import re
import sys
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from steadygpt.errors import BadInput

REPO_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")  # OWNER/NAME
PASS_A_FILE = "Without a network, download it elsewhere and pass the file: --dataset=PATH."


@contextlib.contextmanager
def explaining_hub_errors(repo: str, repo_type: str, advice: str) -> Iterator[None]:
    from huggingface_hub.errors import GatedRepoError

    try:
        yield
    except Exception as error:  # the hub's and its HTTP client's errors share no base class
        if isinstance(error, GatedRepoError) or isinstance(error.__cause__, GatedRepoError):
            page = f"https://huggingface.co/{'datasets/' if repo_type == 'dataset' else ''}{repo}"
            raise BadInput(f"{repo} is gated. Accept its licence at {page}, and log in with: hf auth login") from None
        reason = str(error).strip().partition("\n")[0]
        raise BadInput(f"Can't fetch {repo} from the Hugging Face hub ({reason}). {advice}") from None


def hub_folder(repo: str, patterns: list[str], repo_type: str, advice: str, **options: Any) -> Path:
    """Download the matching files of a repository, or find them in the cache."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import tqdm

    class Bar(tqdm):  # a bar only on a terminal, and only for what takes a while
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs | {"delay": 1, "disable": not sys.stderr.isatty()})

        def refresh(self, *args: Any, **kwargs: Any) -> None:  # tqdm's own would ignore the delay
            if self.format_dict["elapsed"] > 1:
                super().refresh(*args, **kwargs)

    with explaining_hub_errors(repo, repo_type, advice):
        return Path(snapshot_download(repo, repo_type=repo_type, allow_patterns=patterns, tqdm_class=Bar, **options))


class HubFiles:
    """The files that hf://datasets/OWNER/NAME@REVISION/FILES names, at one commit. FILES works like a local glob."""

    def __init__(self, source: str, commits: dict[str, str]) -> None:
        """`commits` holds the commit that each repository is pinned to. If this one isn't in it yet, its current commit
        is added."""
        from huggingface_hub import resolve_revision

        self.repo, revision, self.pattern = parse(source)
        name = f"{self.repo}@{revision}" if revision else self.repo
        with explaining_hub_errors(self.repo, "dataset", PASS_A_FILE):
            if name not in commits:
                commits[name] = resolve_revision(self.repo, repo_type="dataset", revision=revision).resolved
            self.commit = commits[name]
            self.everything = listing(self.repo, self.commit)
        parts = self.pattern.split("/") if self.pattern else []
        self.sizes = {path: size for path, size in self.everything.items() if is_under(path.split("/"), parts)}
        if not self.sizes:
            tops = sorted({path.partition("/")[0] for path in self.everything})
            raise BadInput(f"Nothing is at {source}. At its top, the repository has: {', '.join(tops[:12])}.")

    def are_downloaded(self) -> bool:
        from huggingface_hub import try_to_load_from_cache

        found = (try_to_load_from_cache(self.repo, path, None, self.commit, "dataset") for path in self.sizes)
        return all(isinstance(path, str) for path in found)

    def fetch(self) -> Path:
        """Returns the repository's folder. The hub's * also matches slashes, so the extra files are excluded."""
        loose = self.pattern.replace("**/", "*") or "*"
        patterns = [loose, f"{loose}/*"]
        others = [path for path in self.everything if path not in self.sizes]
        unwanted = [glob.escape(path) for path in others if any(fnmatchcase(path, pattern) for pattern in patterns)]
        return hub_folder(self.repo, patterns, "dataset", PASS_A_FILE, revision=self.commit, ignore_patterns=unwanted)


def parse(source: str) -> tuple[str, str | None, str]:
    from huggingface_hub import parse_hf_uri

    with contextlib.suppress(ValueError):
        if (address := parse_hf_uri(source)).type == "dataset":
            return address.id, address.revision, address.path_in_repo
    raise BadInput(
        f"Can't read {source}. Write hf://datasets/OWNER/NAME/FILES, where FILES may hold a *, "
        "and NAME may end in @REVISION."
    )


def listing(repo: str, commit: str) -> dict[str, int]:
    """Each file's size. A download leaves this in the cache, so the next start needs no network."""
    from huggingface_hub import RepoFile, get_cached_repo_tree, list_repo_tree
    from huggingface_hub.errors import CachedRepoTreeNotFoundError

    try:
        entries = get_cached_repo_tree(repo, repo_type="dataset", revision=commit)
    except CachedRepoTreeNotFoundError:
        entries = list_repo_tree(repo, repo_type="dataset", revision=commit, recursive=True)
    return {entry.path: entry.size for entry in entries if isinstance(entry, RepoFile)}


def is_under(path: Sequence[str], pattern: Sequence[str]) -> bool:
    """Whether a glob matches this file, or a folder above it. Both are split at their slashes."""
    if not path or not pattern:
        return not pattern
    if pattern[0] == "**":
        return is_under(path, pattern[1:]) or is_under(path[1:], pattern)
    return fnmatchcase(path[0], pattern[0]) and is_under(path[1:], pattern[1:])
