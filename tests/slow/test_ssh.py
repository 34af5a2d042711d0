"""A sweep on a worker behind a real sshd, which this test starts on loopback."""

import getpass
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

import pytest

OPTIONS = ("--ops", "cummax,histc", "--checks", "vmap,grad")


@pytest.fixture
def gateway(tmp_path_factory):
    """Returns the --tx spec for a worker that runs the given shell code first."""
    sshd = shutil.which("sshd", path=f"{os.environ['PATH']}:/usr/sbin")
    assert sshd, "install openssh-server"
    folder = tmp_path_factory.mktemp("ssh")
    for key in ("host", "user"):
        subprocess.run(
            ["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / key], check=True
        )
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (folder / "known").write_text(f"[127.0.0.1]:{port} {(folder / 'host.pub').read_text()}")
    (folder / "sshd_config").write_text(
        f"ListenAddress 127.0.0.1:{port}\nHostKey {folder}/host\nPidFile none\nStrictModes no\n"
        f"AuthorizedKeysFile {folder}/user.pub\nPasswordAuthentication no\nUsePAM no\n"
    )
    (folder / "ssh_config").write_text(
        f"Host worker\nHostName 127.0.0.1\nPort {port}\nUser {getpass.getuser()}\nBatchMode yes\n"
        f"IdentityFile {folder}/user\nUserKnownHostsFile {folder}/known\n"
    )
    if os.geteuid() == 0:
        Path("/run/sshd").mkdir(exist_ok=True)  # where a privileged sshd confines itself

    def spec(first=""):
        python = folder / "python"
        python.write_text(f'#!/bin/sh\n{first}\nexec {sys.executable} "$@"\n')
        python.chmod(0o755)
        return f"ssh=worker//ssh_config={folder}/ssh_config//python={python}//chdir={folder}/work"

    with subprocess.Popen([sshd, "-D", "-f", folder / "sshd_config"]) as server:
        try:
            for _ in range(100):
                with socket.socket() as client:
                    if client.connect_ex(("127.0.0.1", port)) == 0:
                        break
                time.sleep(0.1)
            yield spec, folder
        finally:
            server.terminate()


def test_a_remote_worker_needs_no_shared_folder(shell, gateway):
    spec, folder = gateway
    remote = shell.cli("update", *OPTIONS, "--expected", "remote", "--tx", spec(), "--tx", "popen")
    assert remote.returncode == 0, remote.stderr
    assert shell.cli("run", *OPTIONS, "--expected", "remote", "--tx", spec()).returncode == 0
    assert shell.cli("run", *OPTIONS, "--expected", "remote", "-n", 0).returncode == 0
    copied_by_xdist = {"pytest", "_pytest"}
    assert {path.name for path in (folder / "work").iterdir()} <= copied_by_xdist


def test_a_worker_with_another_torch_is_refused(shell, gateway):
    spec, folder = gateway
    (folder / "torch-9.9.0.dist-info").mkdir()
    (folder / "torch-9.9.0.dist-info" / "METADATA").write_text("Name: torch\nVersion: 9.9.0\n")
    done = shell.cli("update", *OPTIONS, "--tx", spec(f"export PYTHONPATH={folder}"))
    assert (done.returncode, "has torch 9.9.0" in done.stderr) == (2, True), done.stderr
    assert not (shell.folder / "expected").exists()
