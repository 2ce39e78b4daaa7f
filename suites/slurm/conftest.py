"""A private one-node Slurm, in the foreground and on the loopback address alone."""

import getpass
import os
import shutil
import socket
import subprocess
import time

import pytest

CONFIGURATION = """
ClusterName=quantcheck
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
SlurmUser={user}
SlurmdUser={user}
AuthType=auth/none
CredType=cred/none
AuthInfo=cred_expire=5
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
JobAcctGatherType=jobacct_gather/none
MpiDefault=none
MailProg=/bin/true
StateSaveLocation={folder}
SlurmdSpoolDir={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
ReturnToService=2
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE
KillWait=10
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 Features=plain
PartitionName=nightly Nodes={host} Default=YES PriorityTier=1
PartitionName=urgent Nodes={host} PriorityTier=2
"""


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def until(condition, what, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"still waiting for {what}"
        time.sleep(0.3)


def output_of(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


@pytest.fixture(scope="session", autouse=True)
def cluster(tmp_path_factory):
    folder, daemons = tmp_path_factory.mktemp("slurm"), []
    settings = {"host": socket.gethostname().partition(".")[0], "user": getpass.getuser()}
    text = CONFIGURATION.format(folder=folder, ports=[free_port(), free_port()], **settings)
    (folder / "slurm.conf").write_text(text)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        patch.setenv("QUANTCHECK_CACHE_DIR", str(folder / "cache"))
        try:
            for name in ("slurmctld", "slurmd"):
                program = shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin")
                assert program, f"install {name}"
                with (folder / f"{name}.log").open("w") as log:
                    daemons.append(subprocess.Popen([program, "-D"], stdout=log, stderr=log))
            until(
                lambda: output_of("sinfo", "-h", "-o", "%t") == "idle",
                f"the node: see {folder}",
                60,
            )
            yield
        finally:
            output_of("scancel", "--me")
            for daemon in reversed(daemons):
                daemon.terminate()
                daemon.wait(30)
