"""Turns a seed into a sequence of kills, and plays it."""

from rank import DISK_SECONDS

# Survivors fail by themselves once they miss a rank. One that hangs is stopped after this time.
SURVIVOR_SECONDS = 3


def wait_for_any_moment(scenario):
    """Sometimes a kill comes before the attempt's first commit, and sometimes after its upload."""
    reader = scenario.random.choice([None, scenario.home, scenario.in_bucket])
    if reader:
        scenario.wait_for_commit(reader)
    scenario.train_for(scenario.random.uniform(0, 2))


def wait_for_save(scenario):
    """Returns while a save is under way, up to a few of its file operations in."""
    attempt = scenario.attempt
    scenario.wait("a save to end", lambda: not attempt.is_saving())
    scenario.wait("a save to begin", attempt.is_saving)
    scenario.train_for(scenario.random.uniform(0, 3 * DISK_SECONDS))


def lose(scenario, ranks, abruptly):
    """Deletes pods. The kubelet takes its time, so an abrupt loss kills their containers first."""
    containers = [scenario.containers[rank] for rank in ranks]
    if abruptly:
        for container in containers:
            container.kill()
    in_save = abruptly and scenario.attempt.is_saving()
    pods = [container.pod for container in containers]
    scenario.log(f"ranks {ranks} are lost{' in mid-save' * in_save}: {', '.join(pods)}")
    scenario.namespace.kubectl("delete", "pod", *pods, *["--force"] * abruptly)
    scenario.counts["kills"] += 1
    scenario.counts["kills of pods"] += 1
    scenario.counts["kills of pods in mid-save"] += in_save
    scenario.attempt.stop(SURVIVOR_SECONDS)


def any_rank(scenario):
    return scenario.random.randrange(len(scenario.containers))


def kill_watch(scenario):
    scenario.log("the watch is killed")
    scenario.driver.check_watch()
    scenario.driver.kill_watch()
    scenario.counts["kills"] += 1
    scenario.counts["kills of the host"] += 1


def start_watch(scenario):
    if not scenario.driver.is_watching:
        scenario.log("a watch starts")
        scenario.driver.start_watch()


def delete_pod(scenario):
    lose(scenario, [any_rank(scenario)], abruptly=False)


def lose_pod_in_save(scenario):
    wait_for_save(scenario)
    lose(scenario, [any_rank(scenario)], abruptly=True)


def lose_rank_0_in_save(scenario):
    wait_for_save(scenario)
    lose(scenario, [0], abruptly=True)


def lose_several_pods(scenario):
    ranks = scenario.random.sample(range(len(scenario.containers)), scenario.random.choice([2, 3]))
    lose(scenario, sorted(ranks), abruptly=True)


def kill_host(scenario):
    """Aims at the time in which the host gathers and commits a save."""
    wait_for_save(scenario)
    scenario.train_for(scenario.random.uniform(0, 0.4))
    kill_watch(scenario)
    scenario.train_for(scenario.random.uniform(0, 1.5))
    start_watch(scenario)


def kill_host_and_pod(scenario):
    """Nothing sees the pod go. The next watch starts before `up`, or once training has resumed."""
    kill_watch(scenario)
    scenario.train_for(scenario.random.uniform(0, 1.5))
    lose_pod_in_save(scenario)
    if scenario.random.random() < 0.5:
        start_watch(scenario)


# Rounds are shuffled, and not drawn one operation at a time, so that a short run has every kind.
ROUND = [
    delete_pod,
    lose_pod_in_save,
    lose_rank_0_in_save,
    lose_several_pods,
    kill_host,
    kill_host,
    kill_host_and_pod,
]


def play(scenario, kills):
    """Plays at least that many kills. The last is of a pod, so that no training is left running."""
    operations = []
    while scenario.counts["kills"] < kills - 1:
        if not operations:
            operations = scenario.random.sample(ROUND, len(ROUND))
        wait_for_any_moment(scenario)
        operation = operations.pop()
        operation(scenario)
        if operation is not kill_host:
            scenario.resume()
            start_watch(scenario)
    wait_for_any_moment(scenario)
    lose_pod_in_save(scenario)
