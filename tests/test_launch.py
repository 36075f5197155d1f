"""The launch scripts' dry runs."""

import os
import pathlib
import shlex
import subprocess

import pytest

ROOT = pathlib.Path(__file__).parents[1]


@pytest.mark.parametrize(
    ("script", "tool"), [("gpu", "docker"), ("slurm", "sbatch"), ("tpu", "gcloud")]
)
def test_a_script_hands_its_arguments_on_unchanged(script, tool, tmp_path):
    odd = "/data/it's $(touch ran) a; folder"
    command = [ROOT / f"launch/{script}.sh", "--dry-run", "cavp_table3:all", odd, "gs://b/runs"]
    environment = {
        "PATH": os.environ["PATH"],
        "HOME": str(tmp_path),
        "TPU_NAME": "a",
        "TPU_ZONE": "b",
    }
    lines = subprocess.check_output(
        [*command, "--config.seed=1"], text=True, env=environment, cwd=tmp_path
    ).splitlines()
    outer = shlex.split(lines[-1])
    inner = shlex.split(outer[-1])
    assert outer[0] == tool
    start = inner.index("train")
    assert inner[start + 1 : start + 4] == [
        "--config=cavp_table3:all",
        f"--data={odd}",
        "--workdir=gs://b/runs",
    ]
    assert "--config.seed=1" in inner
    assert not list(tmp_path.iterdir())


def dry_run(script, *words, home, **variables):
    environment = {"PATH": os.environ["PATH"], "HOME": str(home), "TPU_NAME": "a", "TPU_ZONE": "b"}
    command = [ROOT / f"launch/{script}.sh", "--dry-run", *words]
    environment |= variables
    return subprocess.check_output(command, text=True, env=environment, cwd=home).splitlines()


def test_the_container_gets_shared_memory_a_buckets_key_and_room_for_a_download(tmp_path):
    (key := tmp_path / ".config/gcloud/application_default_credentials.json").parent.mkdir(
        parents=True
    )
    key.touch()
    words = shlex.split(dry_run("gpu", "coco_cavp", "/d/coco", "gs://b/run", home=tmp_path)[-1])
    assert {"--shm-size=8g", f"{key}:/key.json:ro", "/d/coco:/d/coco:ro"} <= set(words)
    assert "GOOGLE_APPLICATION_CREDENTIALS=/key.json" in words
    lines = dry_run("gpu", "coco_cavp", "/d/coco", "/d/run", "--download", home=tmp_path)
    words = shlex.split(lines[-1])
    assert words.count("/d:/d") == 1
    assert f"{tmp_path}/downloads:/home/user/downloads" in words
    assert "key.json" not in lines[-1]


def test_a_tpu_is_reached_through_the_agent_and_its_apt_is_waited_for(tmp_path):
    lines = dry_run("tpu", "coco_cavp", "gs://b/coco", "gs://b/run", home=tmp_path)
    tools = [line.split()[0] for line in lines]
    assert tools.index("ssh-add") < tools.index("gcloud")
    assert "DPkg::Lock::Timeout" in lines[-2]


@pytest.mark.parametrize(("instances", "distributed"), [("a", "false"), ("a\nb c", "true")])
def test_each_compute_engine_instance_is_set_up_and_started(instances, distributed, tmp_path):
    lines = dry_run("tpu", "demo", "gs://b/d", "gs://b/r", home=tmp_path, TPU_INSTANCES=instances)
    calls, names = [line for line in lines if line.startswith("gcloud")], instances.split()
    assert [call.split()[2] for call in calls] == ["scp"] * len(names) + ["ssh"] * 2 * len(names)
    for name, call in zip(names, calls[-len(names) :], strict=True):
        assert call.startswith(f"gcloud compute ssh {name} --zone=b ")
        assert f"--config.runtime.distributed={distributed}" in call
