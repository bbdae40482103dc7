"""kubectl's names for a pod, and `-`, never become local paths."""

import nodeferry
import pytest
from nodeferry import Cluster

from hosts import LOCAL
from pods import busybox_pod, start_pod


def test_a_pod_is_reached_by_kubectls_names_for_it(namespace, tmp_path):
    start_pod(namespace, "p", busybox_pod())
    (tmp_path / "f").write_text("x")
    with Cluster(namespace=namespace) as cluster:
        cluster.copy_to("pod/p", tmp_path / "f", "/tmp/out/f")
        cluster.start_job("job", f"{namespace}/p:/tmp/out", tmp_path / "back")
        cluster.flush()
        with pytest.raises(nodeferry.UsageError, match="not in other"):
            cluster.start_job("push", tmp_path / "back", "other/p:/tmp/in")
    assert (tmp_path / "back/f").read_text() == "x"


def test_what_cannot_be_honoured_is_refused(home):
    with Cluster(LOCAL) as cluster:
        with pytest.raises(nodeferry.UsageError, match="not pods"):
            cluster.start_job("job", "team/p:/tmp/out", "results")
        with pytest.raises(nodeferry.UsageError, match="not pods"):
            cluster.down(["pod/p"])
        with pytest.raises(nodeferry.UsageError, match=r"\./-"):
            cluster.start_job("job", "*:out", "-")
        with pytest.raises(nodeferry.UsageError, match=r"\./-"):
            cluster.copy_from("*", "f", "-")
    assert not (home / "team").exists() and not (home / "-").exists()
