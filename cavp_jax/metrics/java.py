"""pycocoevalcap's Java programs: its tokenizer, METEOR and SPICE.

Its own wrappers write into the install folder, let a stray line break shift captions onto the
wrong images, hang when Java dies, and download CoreNLP unasked. These run the same jars with the
same settings, the two scorers as long-lived processes.
"""

import contextlib
import importlib.resources
import json
import os
import pathlib
import re
import shutil
import subprocess
import tempfile
import threading
import weakref
from collections.abc import Sequence

from cavp_jax import files
from cavp_jax.errors import UserError

SPICE_CATEGORIES = ("All", "Object", "Relation", "Attribute", "Color", "Cardinality", "Size")
SPICE_SERVER = pathlib.Path(__file__).with_name("SpiceServer.java")
CORENLP = "stanford-corenlp-full-2015-12-09"  # The folder in Stanford's archive.
_CORENLP_JARS = ("stanford-corenlp-3.6.0.jar", "stanford-corenlp-3.6.0-models.jar")
_FIRST_JAVA_FOR_SPICE = 11  # It is the first to run a source file.
_METEOR_COMMAND = "java -Dfile.encoding=UTF-8 -Xmx2G -jar meteor-1.5.jar - - -stdio -l en -norm"
_METEOR_PATIENCE = 300  # Seconds for one answer, loading its tables included.


class UnavailableError(UserError):
    """A scorer cannot run. Its score is then left out, and the run goes on."""


def _folder(part: str) -> pathlib.Path:
    """Returns the folder of one of pycocoevalcap's programs, if there is a Java to run it."""
    if not shutil.which("java"):
        raise UnavailableError("Java is not installed (apt-get install default-jre-headless)")
    return pathlib.Path(str(importlib.resources.files("pycocoevalcap") / part))


def version() -> int | None:
    """Returns Java's major version, such as 8 or 17, or None if it is not installed."""
    if not shutil.which("java"):
        return None
    said = subprocess.run(["java", "-version"], capture_output=True, text=True, errors="replace")
    found = re.search(r'version "(?:1\.)?(\d+)', said.stderr)
    return int(found[1]) if found else None


def _lacks_compiler() -> bool:
    """Returns whether Java has been packaged without the module that runs a source file."""
    said = subprocess.run(["java", "--list-modules"], capture_output=True)
    return b"jdk.compiler" not in said.stdout


def check_meteor() -> None:
    """Raises an `UnavailableError` if METEOR cannot run here."""
    _folder("meteor")


def treebank_tokens(texts: Sequence[str]) -> list[str]:
    """Returns what pycocoevalcap's PTBTokenizer makes of each text."""
    from pycocoevalcap.tokenizer import ptbtokenizer

    jar = _folder("tokenizer") / ptbtokenizer.STANFORD_CORENLP_3_4_1_JAR
    options = "edu.stanford.nlp.process.PTBTokenizer", "-preserveLines", "-lowerCase"
    done = subprocess.run(
        ["java", "-Dfile.encoding=UTF-8", "-cp", jar, *options],
        input="".join(f"{' '.join(text.splitlines())}\n" for text in texts).encode(),
        capture_output=True,
        env=_environment(),
    )
    lines = done.stdout.decode().split("\n")[:-1]
    if done.returncode or len(lines) != len(texts):
        said = done.stderr.decode(errors="replace").strip()[-300:]
        raise UserError(f"pycocoevalcap's tokenizer failed, saying: {said}")
    dropped = set(ptbtokenizer.PUNCTUATIONS)
    return [" ".join(w for w in line.rstrip().split(" ") if w not in dropped) for line in lines]


def _environment() -> dict[str, str]:
    """Returns an environment with an English locale, since METEOR fails on a decimal comma."""
    locale = {"language": "en", "country": "US", "language.format": "en", "country.format": "US"}
    options = " ".join(f"-Duser.{name}={value}" for name, value in locale.items())
    # Of all the places that Java takes options from, this variable has the last word.
    return os.environ | {"_JAVA_OPTIONS": f"{os.environ.get('_JAVA_OPTIONS', '')} {options}"}


def _one_line(text: str) -> str:
    """Removes what would break METEOR's protocol: line breaks, control characters and |||."""
    if not text.isprintable():
        text = "".join(c if c.isprintable() or c == "\xad" else " " for c in text)
    return text.replace("|||", " ")


class _Process:
    """A Java program that answers lines with lines. It starts on first use, and after `close`."""

    def __init__(self) -> None:
        self._process: subprocess.Popen | None = None
        self._complaints = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._complaints.close)

    def _command(self) -> tuple[list[str], pathlib.Path]:
        """Returns the command that starts it, and the folder to start it in."""
        raise NotImplementedError

    def _ask(self, request: str, answers: int, patience: float) -> list[str]:
        """Sends a line, and reads `answers` lines within `patience` seconds."""
        process = self._process = self._process or self._start()
        assert process.stdin
        assert process.stdout
        watchdog = threading.Timer(patience, process.kill)
        watchdog.start()
        try:
            process.stdin.write(f"{request}\n".encode())
            process.stdin.flush()
            lines = [process.stdout.readline().decode().strip() for _ in range(answers)]
        finally:
            watchdog.cancel()
        if not all(lines):
            raise BrokenPipeError
        return lines

    def _last_words(self, memory: str) -> str:
        """Says why the process died, from its error stream without the stack traces."""
        self._complaints.seek(0)
        lines = self._complaints.read().decode(errors="replace").splitlines()
        said = " ".join(line for line in lines if not line.startswith(("Picked up", "\t")))[-300:]
        return f"saying: {said}" if said else f"without a word; it needs {memory} of memory"

    def _start(self) -> subprocess.Popen:
        command, folder = self._command()
        self._complaints.truncate(0)
        process = subprocess.Popen(
            command,
            cwd=folder,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._complaints,
            env=_environment(),
            start_new_session=True,  # Ctrl-C is for the training loop, which then saves.
        )
        self._stop = weakref.finalize(self, _stop, process)
        return process

    def close(self) -> None:
        if self._process:
            self._stop()
        self._process = None


def _stop(process: subprocess.Popen) -> None:
    with contextlib.suppress(OSError), process:
        process.kill()


class Meteor(_Process):
    """METEOR. If its process dies, it is started once more."""

    def __call__(
        self, candidates: Sequence[str], references: Sequence[Sequence[str]]
    ) -> tuple[float, list[float]]:
        """Returns the corpus score, and each candidate's."""
        for _ in range(2):
            try:
                statistics = [
                    self._send(["SCORE", *truth, candidate], 1)[0]
                    for candidate, truth in zip(candidates, references, strict=True)
                ]
                *each, total = map(float, self._send(["EVAL", *statistics], len(statistics) + 1))
                return total, each
            except (OSError, ValueError):
                self.close()
        raise UnavailableError(f"METEOR's Java process died twice, {self._last_words('2 GB')}")

    def _send(self, fields: Sequence[str], answers: int) -> list[str]:
        return self._ask(" ||| ".join(map(_one_line, fields)), answers, _METEOR_PATIENCE)

    def _command(self) -> tuple[list[str], pathlib.Path]:
        return _METEOR_COMMAND.split(), _folder("meteor")


def spice_cache() -> pathlib.Path:
    """Returns the folder into which `cavp-jax download spice` unpacks CoreNLP."""
    return pathlib.Path(files.CACHE).expanduser() / "spice"


class Spice(_Process):
    """SPICE's F-scores by category. Each reference is parsed once in the life of the process."""

    def __init__(self) -> None:
        super().__init__()
        folder = _folder("spice")
        if (found := version() or 0) < _FIRST_JAVA_FOR_SPICE:
            raise UnavailableError(
                f"SPICE needs Java {_FIRST_JAVA_FOR_SPICE} or later, and this is Java {found}"
            )
        if _lacks_compiler():
            raise UnavailableError(
                "this Java lacks the module jdk.compiler (apt-get install default-jdk-headless)"
            )
        for place in (spice_cache() / CORENLP, folder / "lib"):  # pycocoevalcap fills the second.
            jars = [place / name for name in _CORENLP_JARS]
            if all(jar.exists() for jar in jars):
                self._class_path = os.pathsep.join(map(str, [folder / "spice-1.0.jar", *jars]))
                return
        raise UnavailableError("CoreNLP is not here (cavp-jax download spice)")

    def __call__(
        self, candidates: Sequence[str], references: Sequence[Sequence[str]]
    ) -> list[dict[str, float | None]]:
        """Returns each candidate's scores. A category that its references lack is None."""
        request = json.dumps([candidates, references])
        try:
            (answer,) = self._ask(request, 1, threading.TIMEOUT_MAX)  # Parsing may take hours.
        except OSError as error:
            self.close()
            cause = self._last_words("8 GB")
            raise UnavailableError(f"SPICE's Java process died, {cause}") from error
        results = [result["scores"] for result in json.loads(answer)]
        return [{name: scores[name]["f"] for name in SPICE_CATEGORIES} for scores in results]

    def _command(self) -> tuple[list[str], pathlib.Path]:
        return ["java", "-Xmx8G", "-cp", self._class_path, str(SPICE_SERVER)], SPICE_SERVER.parent
