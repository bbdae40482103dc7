//! Times what no whole command can show: `plugin-costs NODEFERRY CACHE [BUILT-IN [CALLS]]`.
//!
//! It prints seconds as JSON: for starting the sandbox, for loading the built-in, and for each of
//! that many calls of a policy. With no built-in, it prints their names.

use std::error::Error;
use std::time::{Instant, SystemTime};

use nodeferry_runtime::policy::{Event, Hop, Job};
use nodeferry_runtime::{Compiler, Limits, PluginSource, Policy, Runtime, built_in_names};
use serde_json::{Value, json};

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [nodeferry, cache, name, rest @ ..] = &arguments[..] else {
        println!("{}", json!(Vec::from_iter(built_in_names())));
        return Ok(());
    };
    let started = Instant::now();
    let runtime = Runtime::new(
        Some(cache.into()),
        Compiler::new(nodeferry, ["compile-plugin"]),
    )?;
    let start = started.elapsed();
    let plugin = runtime
        .load(&PluginSource::BuiltIn(name.clone()), &Limits::default())
        .await?;
    let load = started.elapsed() - start;

    let mut calls = Vec::new();
    if let [count] = rest {
        let policy = Policy::new(plugin, Value::Null, Limits::default())?;
        let job = Job {
            name: "job".to_owned(),
            hops: vec![Hop::DriverToBucket],
            may_prune: Vec::new(),
        };
        for _ in 0..count.parse::<u32>()? {
            let started = Instant::now();
            let decision = policy
                .decide(
                    &job,
                    &[],
                    SystemTime::now(),
                    &Event::Start,
                    &Default::default(),
                )
                .await?;
            calls.push(started.elapsed().as_secs_f64());
            if decision.actions.is_empty() {
                return Err("the policy decided nothing".into());
            }
        }
    }
    println!(
        "{}",
        json!({"start": start.as_secs_f64(), "load": load.as_secs_f64(), "calls": calls})
    );
    Ok(())
}
