//! `ec2` and Ray's own AWS provider, on one server.

use serde_json::{Value, json};

use super::User;
use super::moto::{MOTO, REGION, form, tool};
use crate::harness::{Run, WebRequest, repository};

/// The result of each step: see the script.
#[track_caller]
fn ray(user: &User, steps: Value) -> Value {
    let mut command = user.sandbox.program(tool("python").to_str().unwrap());
    command.arg(repository("tests/clouds/ray_aws.py"));
    command.args([REGION, user.config["cluster"].as_str().unwrap()]);
    command
        .env("AWS_ENDPOINT_URL", user.proxy.url())
        .env("RAY_USAGE_STATS_ENABLED", "0");
    command.run_with(steps.to_string().as_bytes()).ok().json()["results"].take()
}

/// Our nodes, in the form of the script's `list`. Ray shows the cluster's name as a tag, too.
fn ours(user: &User) -> Value {
    let mut nodes = user.sandbox.run(&["nodes", "--json"]).ok().json();
    let entry = |node: &mut Value| {
        node["tags"]["ray-cluster-name"] = user.config["cluster"].clone();
        let entry = json!({
            "tags": node["tags"],
            "running": node["state"] == "running",
            "internal": node["internal_addresses"][0],
            "external": node["external_addresses"][0],
        });
        (node["id"].as_str().unwrap().to_owned(), entry)
    };
    nodes
        .as_array_mut()
        .unwrap()
        .iter_mut()
        .map(entry)
        .collect()
}

#[test]
#[ignore = "needs Ray and moto"]
fn ec2_and_rays_provider_see_the_same_nodes_and_tags() {
    User::of("neighbour").sandbox.run(&["up"]).ok();
    let user = User::of("shared").launching(json!({"SubnetIds": MOTO.subnets()}));
    user.sandbox.run(&["up", "worker=3"]).ok();
    let mine = user.ids();
    user.sandbox
        .run(&[
            "tag",
            &mine[0],
            "ray-node-name=ours",
            "note=a <b> & \"ç\"",
            "stage=one",
        ])
        .ok();
    let before = ours(&user);

    let node_config = &user.config["node_types"]["worker"]["config"];
    let results = ray(
        &user,
        json!([
            ["list"],
            ["create_node", node_config, {"ray-node-name": "theirs", "ray-node-type": "head"}, 1],
            ["set_node_tags", mine[0], {"stage": "two"}],
            ["terminate_nodes", [mine[1]]],
            ["list"],
        ]),
    );
    assert_eq!(results[0], before);
    assert_eq!(results[4], ours(&user));
    let theirs = results[1][0].as_str().unwrap();
    assert_eq!(results[4][theirs]["tags"]["ray-node-name"], "theirs");
    assert_eq!(results[4][&mine[0]]["tags"]["stage"], "two");

    user.sandbox
        .run(&["tag", theirs, "ray-node-status=up-to-date"])
        .ok();
    user.sandbox.run(&["down", "--yes", &mine[2]]).ok();
    let left = ray(&user, json!([["list"]]))[0].take();
    assert_eq!((left.as_object().unwrap().len(), &left), (2, &ours(&user)));
    user.sandbox.run(&["down", "--yes"]).ok();
    assert_eq!(
        (MOTO.living("shared").len(), MOTO.living("neighbour").len()),
        (0, 2)
    );
}

#[test]
#[ignore = "needs Ray and moto"]
fn node_config_becomes_the_request_that_boto_makes_of_it() {
    // moto would want all of these to exist.
    let user = User::behind("flat", |action, request| {
        let plain = "Action=RunInstances&ImageId=ami-12c6146b&MinCount=1&MaxCount=1".to_owned();
        let body = if action == "RunInstances" {
            plain
        } else {
            request.body.clone()
        };
        MOTO.forward(&WebRequest {
            body,
            ..request.clone()
        })
    });
    let addresses = json!([{"Ipv6Address": "2001:db8::1"}]);
    let private = json!([{"PrivateIpAddress": "10.0.0.7", "Primary": true}]);
    let user = user.launching(json!({
        "SubnetIds": ["subnet-1"],
        "SecurityGroupIds": ["sg-1"],
        "SecurityGroups": ["a", "b"],
        "KeyName": "key",
        "UserData": "#!/bin/sh\necho é & wait\n",
        "IamInstanceProfile": {"Name": "role"},
        "BlockDeviceMappings": [{"DeviceName": "/dev/sda1", "Ebs": {"VolumeSize": 140, "Encrypted": true}}],
        "InstanceMarketOptions": {"MarketType": "spot", "SpotOptions": {"MaxPrice": "0.5"}},
        "Ipv6Addresses": addresses,
        "ElasticGpuSpecification": [{"Type": "eg1"}],
        "LicenseSpecifications": [{"LicenseConfigurationArn": "arn"}],
        "TagSpecifications": [{"ResourceType": "volume", "Tags": [{"Key": "team", "Value": "a b"}]}],
        "NetworkInterfaces": [{
            "DeviceIndex": 0,
            "SubnetId": "subnet-1",
            "Groups": ["sg-1", "sg-2"],
            "Ipv6Addresses": addresses,
            "PrivateIpAddresses": private,
            "Ipv4Prefixes": [{"Ipv4Prefix": "10.0.1.0/28"}],
        }],
    }));
    user.sandbox.run(&["up", "worker=1", "--no-wait"]).ok();
    let node_config = &user.config["node_types"]["worker"]["config"];
    ray(
        &user,
        json!([["create_node", node_config, {"nodeferry-node-type": "worker"}, 1]]),
    );
    let forms = user
        .proxy
        .take_requests()
        .into_iter()
        .map(|request| form(&request));
    let mut forms: Vec<_> = forms
        .filter(|form| form["Action"] == "RunInstances")
        .collect();
    for form in &mut forms {
        assert!(form.remove("ClientToken").is_some());
    }
    assert_eq!(forms.len(), 2);
    assert_eq!(forms[0], forms[1]);
}
