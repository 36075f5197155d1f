"""What the notebooks share. It runs in their kernel, and needs only the standard library.

Colab's kernel comes with a JAX of its own, which it may have imported, and with a CUDA or TPU
plugin that fits only that version. So the project gets an environment of its own, and the
notebooks run its command: nothing in the kernel is upgraded, and it needs no restart.
"""

import hashlib
import html
import importlib.util
import os
import pathlib
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping

CLONE = pathlib.Path(__file__).resolve().parents[1]
ENVIRONMENT = pathlib.Path.home() / "cavp-env"
MY_DRIVE = pathlib.Path("/content/drive/MyDrive")
IN_COLAB = "google.colab" in sys.modules


def accelerator_extra() -> str:
    """Returns the extra that installs JAX for this machine's accelerator, if it has one."""
    if shutil.which("nvidia-smi") and os.path.exists("/dev/nvidiactl"):
        gpu = subprocess.getoutput("nvidia-smi --query-gpu=driver_version,compute_cap --format=csv")
        found = re.search(r"^(\d+)\.[\d.]+, ([\d.]+)", gpu, re.MULTILINE)
        too_old_for_cuda13 = found and (int(found[1]) < 580 or float(found[2]) < 7.5)
        return "[cuda12]" if too_old_for_cuda13 else "[cuda]"
    return "[tpu]" if importlib.util.find_spec("libtpu") else ""


def install() -> None:
    """Installs Java, and the clone with JAX for this machine, unless they are there."""
    if not shutil.which("java") and shutil.which("apt-get") and os.geteuid() == 0:
        run("apt-get", "update", "-qq")
        run("apt-get", "install", "-y", "-qq", "default-jre-headless")
    os.environ["PATH"] += f"{os.pathsep}{ENVIRONMENT / 'bin'}"
    if shutil.which("cavp-jax"):
        return
    print("Installing the project. This takes a few minutes, once for each runtime.")
    if not importlib.util.find_spec("uv"):
        run(sys.executable, "-m", "pip", "install", "--quiet", "uv")
    uv = sys.executable, "-m", "uv", "--quiet"
    run(*uv, "venv", "--allow-existing", "--python", sys.executable, ENVIRONMENT)
    run(*uv, "pip", "install", "--python", ENVIRONMENT, f"{CLONE}{accelerator_extra()}")


def flags(overrides: Mapping[str, object], prefix: str = "--config.") -> list[str]:
    """Returns config fields as flags. The names may be dotted or nested."""
    words = []
    for name, value in overrides.items():
        nested = isinstance(value, Mapping)
        words += flags(value, f"{prefix}{name}.") if nested else [f"{prefix}{name}={value}"]
    return words


def cavp_jax(*words: object, must_succeed: bool = True) -> None:
    run("cavp-jax", *words, must_succeed=must_succeed)


def run(*words: object, must_succeed: bool = True) -> None:
    """Shows a command's output as it comes. Interrupting the cell lets training save first."""
    with subprocess.Popen(
        [str(word) for word in words],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=_environment(),
        start_new_session=True,
    ) as process:
        assert process.stdout
        try:
            for line in process.stdout:
                print(line, end="")
        except KeyboardInterrupt:
            process.send_signal(signal.SIGTERM)
            print(process.stdout.read())
            raise
    if process.returncode and must_succeed:
        raise SystemExit(f"{words[0]} failed. The reason is above.")


def _environment() -> dict[str, str]:
    # These would lead another environment to the kernel's packages, or pin it to their versions.
    kernel_only = ("PYTHONPATH", "MPLBACKEND", "TPU_LIBRARY_PATH", "UV_SYSTEM_PYTHON")
    return {
        name: value
        for name, value in os.environ.items()
        if name not in kernel_only and not name.endswith("_CONSTRAINT")
    }


def _printed(code: str) -> str:
    """Returns what some code prints in the project's environment."""
    python = pathlib.Path(shutil.which("cavp-jax") or "").resolve().with_name("python")
    done = subprocess.run([python, "-c", code], capture_output=True, text=True, env=_environment())
    if done.returncode:
        raise SystemExit(done.stderr.strip().splitlines()[-1])
    return done.stdout.strip()


def data_folder(table: str, overrides: Mapping[str, object]) -> pathlib.Path:
    """Returns the folder in which a table's rows look for their prepared data."""
    code = (
        "from cavp_jax.config import load_config\n"
        "from cavp_jax.tables.definition import load_table\n"
        f"row = {table!r} + ':' + load_table({table!r}).names[0]\n"
        f"print(load_config(row, {overrides!r}).data.dir)"
    )
    return pathlib.Path(_printed(code))


def located(path: str | os.PathLike) -> pathlib.Path:
    """Returns a path, after mounting Google Drive if it lies there."""
    if IN_COLAB and pathlib.Path(path).is_relative_to(MY_DRIVE) and not MY_DRIVE.exists():
        importlib.import_module("google.colab.drive").mount(str(MY_DRIVE.parent))
    return pathlib.Path(path)


def in_my_drive(folder: str) -> pathlib.Path:
    """Returns a folder of My Drive or, outside Colab, of the working directory."""
    return located(MY_DRIVE / folder if IN_COLAB else folder)


def copy_once(source: pathlib.Path, target: pathlib.Path) -> None:
    """Copies a folder, if it exists and the target does not. The copy appears whole."""
    if source.exists() and not target.exists():
        draft = target.with_name(f"{target.name}.partial")
        shutil.copytree(source, draft, dirs_exist_ok=True)
        draft.rename(target)


def sample_pictures() -> pathlib.Path:
    """Returns a folder of free pictures: Matplotlib's one, and scikit-image's if it is here."""
    matplotlib = _printed("import matplotlib; print(matplotlib.get_data_path())")
    pictures = [pathlib.Path(matplotlib, "sample_data/grace_hopper.jpg")]
    if (spec := importlib.util.find_spec("skimage")) and spec.origin:  # Colab has it.
        data = pathlib.Path(spec.origin).with_name("data")
        pictures += [data / "chelsea.png", data / "coffee.png"]
    (folder := pathlib.Path("samples")).mkdir(exist_ok=True)
    for picture in filter(pathlib.Path.exists, pictures):
        shutil.copy(picture, folder)
    return folder


def upload(photos: pathlib.Path, captions: pathlib.Path) -> None:
    """Asks for files. A CSV becomes `captions`; photographs, or a zip of them, go to `photos`."""
    if not IN_COLAB:
        raise SystemExit(f"Uploading needs Colab. Put your photographs in {photos} yourself.")
    photos.mkdir(parents=True, exist_ok=True)
    for name in importlib.import_module("google.colab.files").upload():
        file = pathlib.Path(name)
        if file.suffix.lower() == ".zip":
            shutil.unpack_archive(file, photos, "zip")
            file.unlink()
        else:
            shutil.move(file, photos / file.name)
    tables = list(photos.rglob("[!.]*.[cC][sS][vV]"))
    if len(tables) > 1:
        raise SystemExit(f"{photos} has {len(tables)} CSV files. Set CAPTIONS to the right one.")
    for table in tables:
        shutil.move(table, captions)


def version_of(*inputs: object) -> str:
    """Returns a short text that changes with any of these files, folders or settings."""
    digest = hashlib.sha256()
    for item in inputs:
        if not isinstance(item, pathlib.Path):
            digest.update(repr(item).encode())
            continue
        for file in filter(pathlib.Path.is_file, sorted([item, *item.rglob("*")])):
            digest.update(os.fsencode(file.relative_to(item)) + file.read_bytes())
    return digest.hexdigest()[:8]


def show_page(path: str | os.PathLike) -> None:
    """Shows one of the project's HTML pages under the cell."""
    page = html.escape(pathlib.Path(path).read_text())
    frame = f'<iframe srcdoc="{page}" width="100%" height="900"></iframe>'
    importlib.import_module("IPython.display").display({"text/html": frame}, raw=True)
