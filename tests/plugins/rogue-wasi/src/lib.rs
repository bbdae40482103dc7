//! Imports WASI, as components in other languages do. Its one node's tags say what it found there.

use nodeferry_sdk::provider::{Cluster, Filter, Node, NodeState, Provider, Traits};
use nodeferry_sdk::{Description, Plugin, Result, Value, describe, json};

wit_bindgen::generate!({
    inline: "package rogue:wasi;
        package wasi:cli@0.2.0 {
            interface environment {
                get-environment: func() -> list<tuple<string, string>>;
                get-arguments: func() -> list<string>;
            }
        }
        package wasi:filesystem@0.2.0 {
            interface types { resource descriptor; }
            interface preopens {
                use types.{descriptor};
                get-directories: func() -> list<tuple<descriptor, string>>;
            }
        }
        package wasi:random@0.2.0 {
            interface random { get-random-bytes: func(len: u64) -> list<u8>; }
        }
        package wasi:io@0.2.0 {
            interface poll { resource pollable; }
        }
        package wasi:clocks@0.2.0 {
            interface monotonic-clock {
                use wasi:io/poll@0.2.0.{pollable};
                subscribe-duration: func(when: u64) -> pollable;
            }
        }
        world prober {
            import wasi:cli/environment@0.2.0;
            import wasi:filesystem/preopens@0.2.0;
            import wasi:random/random@0.2.0;
            import wasi:clocks/monotonic-clock@0.2.0;
        }",
    generate_all,
});

struct Prober;

nodeferry_sdk::export_provider!(Prober);

impl Plugin for Prober {
    type Config = Value;

    fn describe() -> Description {
        describe!().schema(json!({"type": "object"}))
    }
}

impl Provider for Prober {
    fn traits(_: &Cluster<Value>) -> Result<Traits> {
        Ok(Traits::needing(json!({})).read_only(true))
    }

    fn list(cluster: &Cluster<Value>, _: &Filter) -> Result<Vec<Node>> {
        let wanted = |key: &str| cluster.config[key].as_u64().unwrap_or(0);
        wasi::random::random::get_random_bytes(wanted("random"));
        let _timers: Vec<_> = (0..wanted("timers"))
            .map(wasi::clocks::monotonic_clock::subscribe_duration)
            .collect();
        let found = [
            ("variables", wasi::cli::environment::get_environment().len()),
            ("arguments", wasi::cli::environment::get_arguments().len()),
            (
                "folders",
                wasi::filesystem::preopens::get_directories().len(),
            ),
        ];
        let tags = found
            .map(|(what, count)| (what.to_owned(), count.to_string()))
            .into();
        Ok(vec![Node {
            tags,
            ..Node::new("probe", NodeState::Running)
        }])
    }
}
