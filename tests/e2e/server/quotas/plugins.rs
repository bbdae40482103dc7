//! The quotas on what plugins spend.

use super::*;

#[test]
fn spinning_uses_up_the_processor_time_of_its_own_tenant_alone() {
    let both = Neighbours::start(json!({}));
    employ_rogue(&both.red, json!("spin"));
    employ_rogue(&both.blue, json!("spin"));
    both.set(json!({"plugin_cpu": 0.001}));
    // Long before the call's own limit.
    over(both.red.get(MISBEHAVE), "plugin_cpu")
        .header("retry-after")
        .unwrap();
    both.blue.get(&format!("{C}/nodes")).ok();
    both.red.get("/v1/clusters").ok();

    both.set(json!({}));
    both.red.get(&format!("{C}/nodes")).ok();
}

#[test]
fn compiling_is_paid_for_and_what_was_compiled_is_kept() {
    let both = Neighbours::start(json!({"plugin_cpu": 0.001}));
    both.red
        .send("PUT", "/v1/plugins/first", &uncompiled())
        .ok();
    assert!(
        both.metric("plugin_cpu_seconds_total", "work=\"compile\"")
            .unwrap()
            > 0.06
    );
    over(
        both.red.send("PUT", "/v1/plugins/second", &uncompiled()),
        "plugin_cpu",
    );
    assert_eq!(both.red.get("/v1/plugins").ok().list().len(), 1);
    upload(&both.blue, "rogue-policy");
}

#[test]
fn memory_bounds_calls_and_the_compiler_and_is_given_back() {
    let both = Neighbours::start(json!({}));
    employ_rogue(&both.red, json!("eat-memory"));
    employ_rogue(&both.blue, json!("eat-memory"));
    both.set(json!({"plugin_memory": "8MiB"}));
    over(both.red.get(MISBEHAVE), "plugin_memory").says("8 MiB");
    both.blue.get(MISBEHAVE).is(422).says("limits.memory");
    both.wait_until_red_uses("plugin_memory", 0);
    both.red.get(&format!("{C}/nodes")).ok();
    over(
        both.red.send("PUT", "/v1/plugins/new", &uncompiled()),
        "plugin_memory",
    )
    .says("compiling");
}

#[test]
fn memory_is_that_of_all_calls_together() {
    let both = Neighbours::start(json!({}));
    employ_rogue(&both.red, json!("sleep"));
    let (sleeper, used) = (begin(&both.red, MISBEHAVE), || {
        both.metric("quota_used", "quota=\"plugin_memory\"")
            .unwrap()
    });
    wait_until("the call has its memory", || used() >= 65_536.0);
    both.set(json!({"plugin_memory": (used() * 1.5) as u64}));
    over(both.red.get(&format!("{C}/nodes")), "plugin_memory")
        .header("retry-after")
        .unwrap();

    drop(sleeper);
    both.wait_until_red_uses("calls", 0);
    both.red.get(&format!("{C}/nodes")).ok();
}

#[test]
fn calls_that_hang_fill_only_their_own_tenants_places() {
    let both = Neighbours::start(json!({"calls": 2}));
    employ_rogue(&both.red, json!("sleep"));
    employ_rogue(&both.blue, json!("sleep"));
    let _sleepers = [begin(&both.red, MISBEHAVE), begin(&both.red, MISBEHAVE)];
    both.wait_until_red_uses("calls", 2);
    over(both.red.get(&format!("{C}/nodes")), "calls");
    both.blue.get(&format!("{C}/nodes")).ok();

    both.set(json!({"calls": 3}));
    both.red.get(&format!("{C}/nodes")).ok();
}

#[test]
fn tenant_whose_quotas_are_larger_than_the_pool_still_gets_only_half_of_it() {
    const FIRST_AND_HALF: u32 = 1 + 512;
    let vast = json!({"calls": 5000, "requests": 5000, "request_rate": 5000, "plugin_memory": "64GiB", "plugin_cpu": 4});
    let both = Neighbours::start(vast);
    employ_rogue(&both.red, json!("sleep"));
    employ_rogue(&both.blue, json!("sleep"));
    let _sleepers: Vec<_> = (0..FIRST_AND_HALF)
        .map(|_| begin(&both.red, MISBEHAVE))
        .collect();
    both.wait_until_red_uses("calls", FIRST_AND_HALF);
    over(both.red.get(&format!("{C}/nodes")), "calls").says("crowded");
    both.blue.get(&format!("{C}/nodes")).ok();
}

#[test]
fn call_that_hangs_ends_with_the_grants_that_it_began_with() {
    let both = Neighbours::start(json!({}));
    employ_rogue(&both.red, json!("sleep"));
    std::thread::scope(|scope| {
        let hanging = scope.spawn(|| both.red.get(MISBEHAVE));
        both.wait_until_red_uses("calls", 1);
        both.server
            .sandbox
            .write("tenants.yaml", "tenants: {red: {}, blue: {}}");
        hanging
            .join()
            .unwrap()
            .is(424)
            .says("changed this tenant's rights");
    });
    both.wait_until_red_uses("calls", 0);
}
