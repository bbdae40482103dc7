//! Imports WASI, as components in other languages do. Its one node's tags say what it found there.

use nodeferry_sdk::provider::{Cluster, Filter, Node, NodeState, Provider, Traits};
use nodeferry_sdk::{Description, Plugin, Result, describe, json};
use serde::de::IgnoredAny;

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
        world prober {
            import wasi:cli/environment@0.2.0;
            import wasi:filesystem/preopens@0.2.0;
        }",
    generate_all,
});

struct Prober;

nodeferry_sdk::export_provider!(Prober);

impl Plugin for Prober {
    type Config = IgnoredAny;

    fn describe() -> Description {
        describe!()
    }
}

impl Provider for Prober {
    fn traits(_: &Cluster<IgnoredAny>) -> Result<Traits> {
        Ok(Traits::needing(json!({})).read_only(true))
    }

    fn list(_: &Cluster<IgnoredAny>, _: &Filter) -> Result<Vec<Node>> {
        let found = [
            ("variables", wasi::cli::environment::get_environment().len()),
            ("arguments", wasi::cli::environment::get_arguments().len()),
            ("folders", wasi::filesystem::preopens::get_directories().len()),
        ];
        let tags = found.map(|(what, count)| (what.to_owned(), count.to_string())).into();
        Ok(vec![Node { tags, ..Node::new("probe", NodeState::Running) }])
    }
}
