"""Builds the manual as a searchable site, and fails on a broken link. Run it with `make docs`.

The pages link to each other and to source files by their paths in the repository, so the site keeps those paths.
"""

import logging
import re
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory

from mkdocs.commands.build import build as build_with_mkdocs
from mkdocs.config import load_config

ROOT = Path(__file__).parents[1]
TARGET = ROOT / "site"

_LINKED_PATH = re.compile(r"\]\((?!https?:)([^)#]+)")


def _files(root: Path) -> set[Path]:
    """The pages, and every file that one of them links to."""
    pages = {*root.glob("*.md"), *root.glob("docs/**/*.md")}
    linked = {
        (page.parent / path).resolve()
        for page in pages
        for path in _LINKED_PATH.findall(page.read_text(encoding="utf-8"))
    }
    return pages | {path for path in linked if path.is_file()}


def build(root: Path, target: Path) -> None:
    with TemporaryDirectory() as folder:
        for file in _files(root):
            copy = Path(folder) / file.relative_to(root)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(file, copy)
        config = load_config(str(root / "mkdocs.yml"), docs_dir=folder, site_dir=str(target))
        config.plugins.on_startup(command="build", dirty=False)
        build_with_mkdocs(config)


if __name__ == "__main__":
    logging.basicConfig(level=logging.WARNING)
    build(ROOT.resolve(), TARGET)
    print(f"Serve the manual with: python3 -m http.server --bind 127.0.0.1 --directory {TARGET} 8000")
