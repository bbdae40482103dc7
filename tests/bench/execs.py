"""The cost of running a command on a pod."""

from collections.abc import Iterator

import pods
from contest import Contender, Run, contest
from report import Line, against
from rig import Rig


def exec_true(rig: Rig) -> Iterator[Line]:
    kubectl = Contender("kubectl exec", lambda: Run(["kubectl", "exec", pods.MAIN, "--", "true"]))
    ours = Contender(
        "nodeferry", lambda: Run([rig.nodeferry, "exec", pods.MAIN, "--", "true"]), rig.peaks
    )
    # A run this short is noisy, and costs little to repeat.
    contest(rig, [ours, kubectl], rounds=7 * rig.options.runs)
    yield against("`exec POD -- true`", ours, [kubectl], 1.8)

    strangers = {f"new-{number}": rig.folder for number in range(2 * rig.options.runs)}
    pods.start(rig, "new", strangers, agent=False)
    unmet = iter(strangers)

    def meet(*prefix: str) -> Run:
        return Run([*prefix, rig.nodeferry, "exec", next(unmet), "--", "true"])

    first = Contender("first contact", meet, rig.peaks)
    first_ever = Contender("first use", lambda: meet("env", f"HOME={rig.fresh()}"), rig.peaks)
    contest(rig, [first, first_ever])
    pods.stop(rig, "new")
    yield against("The same, first contact (sends the agent)", first, [kubectl], None)
    yield against("The same, first use (also compiles the provider)", first_ever, [kubectl], None)
