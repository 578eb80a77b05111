"""Every saved session and result that the window knows of, with the names and notes given them.

Names and notes have a file of their own, so naming a session never writes to it.
"""

import json
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock
from pydantic import BaseModel, TypeAdapter
from PySide6.QtCore import QSettings

from decodescope.errors import DecodescopeError
from decodescope.files import write_text
from decodescope.formatting import visible
from decodescope.results.kinds import kind_of
from decodescope.session.reader import is_being_written
from decodescope.studies.load_sweep.result import points_folder
from decodescope_app.storage import private_folder, sessions_folder

_NOTES_FILE = "notes.json"
_TIME = "%Y-%m-%d %H:%M:%S"


class Annotation(BaseModel, frozen=True):
    name: str = ""
    note: str = ""


_BLANK = Annotation()
_ANNOTATIONS = TypeAdapter(dict[str, Annotation])


class Entry(NamedTuple):
    path: Path
    # Its first line is the date and the title.
    description: str
    annotation: Annotation
    # With the size of each. A load sweep has a session for each load.
    files: dict[Path, int]

    @property
    def size(self) -> int:
        return sum(self.files.values())

    def delete_files(self) -> None:
        if is_being_written(self.path):
            raise DecodescopeError(f"A run is still writing {self.path}, so it was not deleted.")
        try:
            for path in self.files:
                path.unlink(missing_ok=True)
        except OSError as error:
            raise DecodescopeError(f"Cannot delete {error.filename}: {error.strerror}.") from error
        # It stays if it holds anything else.
        with suppress(OSError):
            points_folder(self.path).rmdir()

    def matches(self, query: str) -> bool:
        parts = (self.annotation.name, self.annotation.note, self.description, self.path.name)
        text = "\n".join(parts).casefold()
        return all(word in text for word in query.casefold().split())


def total_size(entries: list[Entry]) -> int:
    """A load's session that is also listed by itself counts once."""
    return sum({path: size for entry in entries for path, size in entry.files.items()}.values())


class Catalog:
    def __init__(self, settings: QSettings) -> None:
        self._settings = settings

    def entries(self) -> list[Entry]:
        """All in the sessions folder, and those that were opened from elsewhere."""
        descriptions, annotations = self._read("recent"), _readable_annotations()
        modified, entries = self._read("modified"), []
        for path in {*map(Path, descriptions), *sessions_folder().glob("*.h5")}:
            with suppress(OSError):
                description = descriptions.get(str(path)) or _describe_unopened(path)
                annotation = annotations.get(str(path), _BLANK)
                if str(path) in modified and modified[str(path)] != _modification_time(path):
                    # It may be another run by now, which must not be deleted under the old name.
                    description = _describe_unopened(path, "Changed since it was opened")
                    annotation = _BLANK
                entries.append(Entry(path, description, annotation, _files_of(path)))
        return entries

    def add(self, path: Path, result: object) -> Entry | None:
        """None if its file has gone."""
        started, title, details = kind_of(result).headline(result)
        lines = [f"{started.astimezone():{_TIME}} · {title}", *details]
        path, description = path.absolute(), "\n".join(map(visible, lines))
        self._write("recent", self._read("recent") | {str(path): description})
        with suppress(OSError):
            # The window never writes over a session in its own folder.
            if path.parent != sessions_folder():
                self._note_version(path, started.isoformat())
            return Entry(path, description, self.annotation_of(path), _files_of(path))
        return None

    def _note_version(self, path: Path, started: str) -> None:
        """A name and a note belong to a run, and go when another run replaces its file."""
        starts = self._read("started")
        if starts.get(str(path), started) != started and self.annotation_of(path) != _BLANK:
            with suppress(DecodescopeError):
                self.annotate([path], name="", note="")
        self._write("started", starts | {str(path): started})
        self._write("modified", self._read("modified") | {str(path): _modification_time(path)})

    def annotation_of(self, path: Path) -> Annotation:
        return _readable_annotations().get(str(path.absolute()), _BLANK)

    def name_of(self, path: Path) -> str:
        """What the user calls it. The window's own files are named by the time, which is short."""
        if name := self.annotation_of(path).name.strip():
            return name
        started = self._read("recent").get(str(path.absolute()), "").partition(" · ")[0]
        is_ours = path.absolute().parent == sessions_folder()
        return f"the run of {started.partition(' ')[2]}" if is_ours and started else ""

    def annotate(self, paths: list[Path], **fields: str) -> None:
        """Sets only the given fields, since another window may have changed the others."""
        file = private_folder("sessions") / _NOTES_FILE
        try:
            with FileLock(file.with_name(".notes.lock"), timeout=2):
                merged = _read_annotations()
                for path in map(str, paths):
                    merged[path] = merged.get(path, _BLANK).model_copy(update=fields)
                kept = {path: each.model_dump() for path, each in merged.items() if each != _BLANK}
                write_text(json.dumps(kept, indent=1), file, overwrite=True)
        except OSError as error:
            raise DecodescopeError(f"Cannot write {file}: {error.strerror or error}") from error

    def forget(self, entries: list[Entry]) -> None:
        """Takes them off the list, with their names and notes, and leaves their files."""
        gone = {str(entry.path) for entry in entries}
        for key in ("recent", "started", "modified"):
            self._write(
                key, {path: text for path, text in self._read(key).items() if path not in gone}
            )
        if named := gone & _readable_annotations().keys():
            self.annotate(list(map(Path, named)), name="", note="")

    def _read(self, key: str) -> dict[str, str]:
        """A text for each path. Another window may have added some."""
        self._settings.sync()
        return dict(json.loads(str(self._settings.value(key, "{}"))))

    def _write(self, key: str, by_path: dict[str, str]) -> None:
        self._settings.setValue(key, json.dumps(by_path))
        self._settings.sync()


def _read_annotations() -> dict[str, Annotation]:
    file = sessions_folder() / _NOTES_FILE
    try:
        return _ANNOTATIONS.validate_python(json.loads(file.read_bytes()))
    except FileNotFoundError:
        return {}
    except (OSError, ValueError) as error:
        raise DecodescopeError(
            f"The names and notes in {file} cannot be read. Fix that file, or move it away."
        ) from error


def _readable_annotations() -> dict[str, Annotation]:
    """A damaged file does not stop the list. Changing a name says what is wrong with it."""
    with suppress(DecodescopeError):
        return _read_annotations()
    return {}


def _modification_time(path: Path) -> str:
    return str(path.stat().st_mtime_ns)


def _describe_unopened(path: Path, state: str = "Not opened yet") -> str:
    changed = datetime.fromtimestamp(path.stat().st_mtime)
    return f"{changed:{_TIME}} · {state}\n{visible(path.name)}"


def _files_of(path: Path) -> dict[Path, int]:
    folder = points_folder(path)
    points = [] if folder.is_symlink() else sorted(folder.glob("point-*.h5"))
    return {file: file.stat().st_size for file in (path, *points)}
