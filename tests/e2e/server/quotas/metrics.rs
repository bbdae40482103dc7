//! `/metrics`.

use std::time::Instant;

use super::*;

const JOB: &str = "cluster=\"c\",sync_job=\"out\"";

#[test]
fn requests_denials_bytes_and_calls_are_counted_exactly() {
    let both = Neighbours::start(json!({"clusters": 1}));
    let red = &both.red;
    employ_rogue(
        red,
        json!({"kubernetes": {"verb": "list", "namespace": "other"}}),
    );
    let calls = both.metric("plugin_calls_total", "").unwrap();
    (0..3).for_each(|_| _ = red.get(&format!("{C}/nodes")).ok());
    red.get(MISBEHAVE).is(403);
    red.send("PUT", "/v1/files?path=a", &[0; 1000]).is(204);
    red.with_header("Range", "bytes=0-99")
        .get("/v1/files?path=a")
        .is(206);
    (0..2).for_each(|_| _ = over(red.put("/v1/clusters/second", local_cluster(0)), "clusters"));
    red.get("/v1/tenants").is(403);

    for (name, labels, value) in [
        ("requests_total", "status=\"200\"", 5.0),
        ("requests_total", "status=\"429\"", 2.0),
        ("denials_total", "reason=\"clusters\"", 2.0),
        ("denials_total", "reason=\"grant\"", 1.0),
        ("denials_total", "reason=\"rights\"", 2.0),
        ("transferred_bytes_total", "via=\"upload\"", 1000.0),
        ("transferred_bytes_total", "via=\"download\"", 100.0),
        (
            "transferred_bytes_total",
            "via=\"plugin\"",
            component("rogue-provider").len() as f64,
        ),
        ("plugin_calls_total", "", calls + 4.0),
        ("quota_limit", "quota=\"clusters\"", 1.0),
        ("quota_used", "quota=\"clusters\"", 1.0),
        ("quota_used", "quota=\"plugins\"", 1.0),
        ("cluster_up", "cluster=\"c\"", 1.0),
    ] {
        assert_eq!(both.metric(name, labels), Some(value), "{name} {labels}");
    }
}

#[test]
fn plugin_time_is_processor_time() {
    let both = Neighbours::start(json!({}));
    upload(&both.red, "rogue-provider");
    let provider =
        json!({"plugin": "uploaded:rogue-provider", "config": {"do": "spin", "when": "misbehave"}});
    both.red
        .put(
            C,
            json!({"provider": provider, "limits": {"provider_cpu_time": "300ms"}}),
        )
        .ok();
    let seconds = || {
        both.metric("plugin_cpu_seconds_total", "work=\"call\"")
            .unwrap()
    };
    let (before, started) = (seconds(), Instant::now());
    both.red.get(MISBEHAVE).is(422).says("CPU time of 300ms");
    let spent = seconds() - before;
    assert!(
        (0.3..=started.elapsed().as_secs_f64()).contains(&spent),
        "{spent}"
    );
}

#[test]
fn lag_grows_while_a_job_sends_nothing_and_a_flush_ends_it() {
    let both = Neighbours::start(json!({}));
    let (red, node) = (&both.red, one_node(&both.red));
    upload(red, "rogue-policy");
    shell(
        red,
        &node,
        "mkdir out; head -c 6000 /dev/zero >out/a; head -c 6000 /dev/zero >out/b",
    );
    gather(
        red,
        json!({"plugin": "uploaded:rogue-policy", "config": {"idle": true}}),
    );
    wait_until("the job is behind", || {
        both.metric("job_lag_seconds", JOB) > Some(1.0)
    });
    assert_eq!(both.metric("job_sent_bytes_total", JOB), Some(0.0));

    let flushed = Instant::now();
    assert_eq!(flush(red), [""; 0]);
    let lag = both.metric("job_lag_seconds", JOB).unwrap();
    let status = &red.get(&format!("{C}/jobs")).ok().json()[0];
    assert!(
        lag.max(status["lag_seconds"].as_f64().unwrap()) <= flushed.elapsed().as_secs_f64(),
        "{lag} {status}"
    );
    assert_eq!([&status["sent_files"], &status["sent_bytes"]], [2, 12_000]);
    assert!(
        (1..=200).contains(&status["bytes_per_second"].as_u64().unwrap()),
        "{status}"
    );
    for (name, value) in [
        ("job_sent_files_total", 2.0),
        ("job_sent_bytes_total", 12_000.0),
        ("job_failing", 0.0),
    ] {
        assert_eq!(both.metric(name, JOB), Some(value), "{name}");
    }
    assert_eq!(both.metric("quota_used", "quota=\"nodes\""), Some(1.0));
}

#[test]
fn tenant_sees_only_its_own_and_an_operator_everyones() {
    let Neighbours {
        red,
        blue,
        operator,
        server,
    } = Neighbours::start(json!({}));
    blue.put("/v1/clusters/secret", local_cluster(0)).ok();
    server.anonymous().get("/metrics").is(401);
    server
        .client(&["--tenant", "blue", "--cluster", "other"])
        .get("/metrics")
        .is(403);

    for client in [red, operator.with_header("Nodeferry-Tenant", "red")] {
        let own = client.get("/metrics").ok().text();
        let samples: Vec<_> = own.lines().filter(|line| !line.starts_with('#')).collect();
        assert!(
            !samples.is_empty() && samples.iter().all(|line| line.contains("{tenant=\"red\"")),
            "{own}"
        );
    }
    let all = operator.get("/metrics").ok().text();
    for series in [
        r#"cluster_up{tenant="blue",cluster="secret"}"#,
        r#"denials_total{tenant="",reason="token"}"#,
        r#"request_seconds_count{operation="putCluster"}"#,
        r#"request_seconds_bucket{le="+Inf",operation="putCluster"}"#,
    ] {
        assert_eq!(sample(&all, series), Some(1.0), "{series} in {all}");
    }
}

#[test]
fn no_word_of_a_request_makes_a_series_and_a_deleted_cluster_leaves_none() {
    let Neighbours {
        red,
        operator,
        server,
        ..
    } = Neighbours::start(json!({}));
    let series_after = |word: &str| {
        let cluster = format!("/v1/clusters/{word}");
        red.get(&format!("{cluster}/nodes/{word}")).is(404);
        red.get(&format!("/{word}")).is(404);
        server.anonymous().with_token(word).get(&cluster).is(401);
        red.put(&cluster, local_cluster(0)).ok();
        red.put(
            &format!("{cluster}/jobs/{word}"),
            json!({"from": "*:out", "to": "./out"}),
        )
        .ok();
        red.delete(&cluster).ok();
        operator.get("/metrics").ok();
        let all = operator.get("/metrics").ok().text();
        Vec::from_iter(
            all.lines()
                .map(|line| line.rsplit_once(' ').unwrap().0.to_owned()),
        )
    };
    assert_eq!(series_after("first"), series_after("second"));
}
