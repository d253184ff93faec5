"""Builds the image with buildah, and runs it as a container engine would, but with no engine."""

import contextlib
import json
import os
import shlex
import shutil
from dataclasses import dataclass
from pathlib import Path

import psutil
import pytest

from deploy.programs import CHECKOUT, TOOLS, run, running
from support.server import wait_for

BASE_ARCHIVE = TOOLS / "base.tar"
# What Docker gives a container under --read-only. Not even /tmp can be written.
_SYSTEM_MOUNTS = """
mount --bind . . && mount -o remount,bind,ro . && cd "$PWD"
mount -t proc proc proc
mount -t sysfs -o ro sysfs sys
mount -t tmpfs -o mode=755 tmpfs dev
for name in null zero urandom; do touch dev/$name && mount --bind /dev/$name dev/$name; done
mkdir dev/shm && mount -t tmpfs -o size=64m tmpfs dev/shm
"""


@dataclass
class Image:
    root: Path
    config: dict

    def command(self, argv, mounts=None, env=None):
        """Runs ``argv`` as process 1. ``mounts`` maps each path inside to a folder and "ro" or "rw"."""
        lines = [f"cd {shlex.quote(str(self.root))}", _SYSTEM_MOUNTS]
        for inside, (folder, mode) in (mounts or {}).items():
            (self.root / inside[1:]).mkdir(parents=True, exist_ok=True)
            lines.append(shlex.join(["mount", "--bind", "-o", mode, str(folder), inside[1:]]))
        variables = [*self.config["Env"], *(f"{name}={value}" for name, value in (env or {}).items())]
        enter = [shutil.which("chroot"), f"--userspec={self.config['User']}", "--groups=", "."]
        start = ["/usr/bin/env", "-i", f"--chdir={self.config['WorkingDir']}", *variables, *argv]
        lines.append(shlex.join(["exec", "setpriv", "--no-new-privs", *enter, *start]))
        return ["unshare", "--mount", "--pid", "--kill-child", "sh", "-ec", "\n".join(lines)]

    def new_volume(self, inside, folder):
        """Docker gives a new volume the owner and mode that the image has at its mount point."""
        model = (self.root / inside[1:]).stat()
        folder.mkdir()
        folder.chmod(model.st_mode)
        os.chown(folder, model.st_uid, model.st_gid)
        return folder

    @contextlib.contextmanager
    def running(self, log_path, arguments=None, **options):
        """Yields the process whose status is the container's, and the container's process 1."""
        argv = [*self.config["Entrypoint"], *(arguments or self.config["Cmd"])]
        with running(log_path, *self.command(argv, **options)) as outer:
            (first,) = wait_for(psutil.Process(outer.pid).children)
            try:
                yield outer, first
            finally:
                with contextlib.suppress(psutil.NoSuchProcess):
                    first.kill()  # A change of user cancels --kill-child.


def build_image(folder):
    if not BASE_ARCHIVE.is_file() or os.geteuid() != 0:
        pytest.skip("needs root, and the base image that `make test-deploy` makes")

    def buildah(*arguments):
        store = ["--root", folder / "store", "--runroot", folder / "state", "--storage-driver=vfs"]
        return run("buildah", *store, *arguments, env={"BUILDAH_ISOLATION": "chroot"}).strip()

    base = buildah("from", "scratch")
    buildah("add", base, BASE_ARCHIVE, "/")
    buildah("config", "--env=PATH=/usr/sbin:/usr/bin:/sbin:/bin", base)
    buildah("commit", "--rm", base, "base")
    flags = ["--pull-never", "--format=docker", "--build-arg=BASE=base", "--tag=lowbit"]
    if certificates := os.environ.get("PIP_CERT"):
        flags.append(f"--secret=id=ca-bundle,src={certificates}")
    buildah("build", *flags, "--file", CHECKOUT / "docker/Dockerfile", CHECKOUT)
    config = json.loads(buildah("inspect", "--type=image", "lowbit"))["Docker"]["config"]
    root = Path(buildah("mount", buildah("from", "--pull-never", "lowbit")))
    (root / "etc/hosts").write_text("127.0.0.1 localhost\n")  # an engine supplies this
    return Image(root, config)
