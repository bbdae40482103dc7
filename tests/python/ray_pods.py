"""Ray on a head pod and two worker pods that share no folder. Only the head has nodeferry."""

import sys
from pathlib import Path

import nodeferry
from nodeferry._binary import find_binary

from pods import PYTHON, kubectl, python_pod, start_pod, wait_for

RAY = {"RAY_AUTH_TOKEN": "0123456789abcdef" * 4}
START = ["ray", "start", "--block", "--object-store-memory=100000000", "--disable-usage-stats"]


class Head:
    def __init__(self, namespace, cluster, driver):
        self.namespace = namespace
        self.cluster = cluster
        self.driver = driver

    def run(self, script):
        return self.cluster.exec("head", ["sh", "-c", script]).stdout.decode()

    def drive(self, verb):
        show = sys.stdout.buffer.write
        argv = [PYTHON, "-u", str(self.driver), verb]
        return self.cluster.exec("head", argv, on_stdout=show, on_stderr=show)

    def start_worker(self, name):
        address = self.cluster.find("head").internal_addresses[0]
        # Its working directories are then not where the driver would have them.
        join = [f"--address={address}:6379", "--num-cpus=1", "--temp-dir=/tmp/elsewhere"]
        worker = python_pod(command=[*START, *join], env=RAY)
        worker["spec"]["automountServiceAccountToken"] = False
        # Ray gives a raylet 30 s to start, which a busy machine can miss.
        worker["spec"]["restartPolicy"] = "OnFailure"
        start_pod(self.namespace, name, worker)


def start_ray(namespace, cluster, driver, variables):
    # It may not exec in the head, whose own trials need no sync.
    execs = ["--resource=pods/exec", *(f"--resource-name=worker-{n}" for n in (1, 2, 3))]
    roles = {"look": ["--verb=get,list", "--resource=pods"], "exec": ["--verb=get,create", *execs]}
    for role, rule in roles.items():
        kubectl("-n", namespace, "create", "role", role, *rule)
        account = f"--serviceaccount={namespace}:default"
        kubectl("-n", namespace, "create", "rolebinding", role, f"--role={role}", account)
    package, binary = Path(nodeferry.__file__).parent.parent, find_binary()
    variables = variables | RAY | {"PYTHONPATH": str(package), "NODEFERRY_BINARY": str(binary)}
    variables |= {"TUNE_GLOBAL_CHECKPOINT_S": "1"}
    head = [*START, "--head", "--include-dashboard=false"]
    head += ["--num-cpus=0", '--resources={"head": 1}']
    mounts = [package, binary, driver]
    start_pod(namespace, "head", python_pod(command=head, env=variables, mounts=mounts))
    wait_for(lambda: "Ray runtime started" in kubectl("-n", namespace, "logs", "head"), pause=0.5)
    started = Head(namespace, cluster, driver)
    for name in ("worker-1", "worker-2"):
        started.start_worker(name)
    return started
