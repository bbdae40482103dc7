//! What an autoscaler asks of `ec2`, and no command does.

use std::collections::BTreeMap;

use nodeferry_base::{Environment, StateFolder};
use nodeferry_cluster::{Cluster, Config, Host};
use nodeferry_runtime::{Compiler, ErrorKind, Launch, NodeType, Provider, Runtime};
use nodeferry_transport::kubernetes::Settings;
use serde_json::json;

use super::User;
use super::moto::{MOTO, REGION, refusal};
use crate::harness::Sandbox;

/// AWS's chain would read this process's own keys, so moto gets a fixed header in place of a signature.
async fn provider(user: User) -> (User, Provider) {
    let header = json!({"file": "scope", "header": "authorization", "hosts": ["127.0.0.1"], "allow_http": true});
    let user = user.with("", json!({"credentials": {"aws": header}}));
    user.sandbox.write(
        "scope",
        format!("AWS4-HMAC-SHA256 Credential=test/20000101/{REGION}/ec2/aws4_request"),
    );
    let environment = Environment::new([], user.sandbox.path(""));
    let config = Config::load("nodeferry.yaml".as_ref(), &environment).unwrap();
    let runtime = Runtime::new(
        Some(Sandbox::cache().join("nodeferry/plugins")),
        Compiler::new(Sandbox::BINARY, ["compile-plugin"]),
    )
    .unwrap();
    let host = Host::new(
        environment,
        runtime,
        StateFolder::new(user.sandbox.path("state")),
        Settings::default(),
    );
    let provider = Cluster::open(host, config).await.unwrap().provider();
    (user, provider)
}

#[tokio::test]
#[ignore = "needs moto"]
async fn resources_come_from_the_instance_type_unless_they_are_given() {
    let (user, provider) = provider(User::of("sized")).await;
    let of_type = |name: &str| NodeType {
        config: json!({"InstanceType": name}),
        ..NodeType::default()
    };
    let head = NodeType {
        resources: [("CPU".to_owned(), 0.0)].into(),
        ..of_type("m5.large")
    };
    let mut types = BTreeMap::from([
        ("head".to_owned(), head),
        ("gpu".to_owned(), of_type("g4dn.12xlarge")),
    ]);
    assert_eq!(
        provider.complete(&mut types).await.unwrap()["region"],
        REGION
    );
    assert_eq!(
        json!(types["head"].resources),
        json!({"CPU": 0.0, "memory": 6_012_954_214.0})
    );
    let gpu =
        json!({"CPU": 48.0, "GPU": 4.0, "accelerator_type:T4": 1.0, "memory": 144_310_901_145.0});
    assert_eq!(json!(types["gpu"].resources), gpu);
    assert_eq!(user.actions(), ["DescribeInstanceTypes"]);

    types.insert("odd".to_owned(), of_type("m5.enormous"));
    let error = provider.complete(&mut types).await.unwrap_err();
    assert!(
        error.kind() == ErrorKind::InvalidConfig && error.to_string().contains("m5.enormous"),
        "{error}"
    );
    assert_eq!(
        provider.config_for_head().await.unwrap()["use_internal_ips"],
        true
    );
}

#[tokio::test]
#[ignore = "needs moto"]
async fn failed_launch_has_a_kind_and_ec2s_code_as_its_category() {
    let user = User::behind("typed", |action, request| match action {
        "RunInstances" if request.body.contains("ami-0") => {
            refusal(400, "InvalidAMIID.NotFound", "No such image.")
        }
        "RunInstances" => refusal(500, "InsufficientInstanceCapacity", "None left."),
        _ => MOTO.forward(request),
    });
    let (_user, provider) = provider(user).await;
    for (image, kind, category) in [
        ("ami-0", ErrorKind::InvalidConfig, "InvalidAMIID.NotFound"),
        (
            "ami-1",
            ErrorKind::NoCapacity,
            "InsufficientInstanceCapacity",
        ),
    ] {
        let launch = Launch {
            config: json!({"ImageId": image}),
            count: 1,
            ..Launch::default()
        };
        let failure = provider.create(&launch).await.unwrap_err().failure;
        assert_eq!(
            (failure.kind, failure.launch_category.as_deref()),
            (kind, Some(category))
        );
    }
}
