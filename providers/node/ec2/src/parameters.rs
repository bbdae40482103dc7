//! Turns Ray's `node_config`, which is boto3's arguments to RunInstances, into EC2's query parameters.

use base64::Engine;
use nodeferry_sdk::{Error, Pairs, Result, Value, json};
use serde::Deserialize;
use serde_json::Map;

use crate::api::pair;
use crate::tags;

/// Set for each request, whatever the config says.
const OURS: [&str; 5] = ["Action", "ClientToken", "MaxCount", "MinCount", "Version"];

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
pub(crate) struct NodeConfig {
    /// Ray's own key: RunInstances takes one.
    #[serde(default)]
    subnet_ids: Vec<String>,
    #[serde(default)]
    tag_specifications: Vec<TagSpecification>,
    user_data: Option<String>,
    #[serde(flatten)]
    rest: Map<String, Value>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase", deny_unknown_fields)]
struct TagSpecification {
    resource_type: String,
    tags: Vec<Tag>,
}

#[derive(Deserialize)]
#[serde(rename_all = "PascalCase", deny_unknown_fields)]
struct Tag {
    key: String,
    #[serde(default)]
    value: String,
}

pub(crate) struct Plan {
    pub(crate) parameters: Pairs,
    /// The instances', as they are stored.
    pub(crate) tags: Pairs,
    /// To try in turn. One that is None leaves the choice to the other parameters.
    pub(crate) subnets: Vec<Option<String>>,
}

impl NodeConfig {
    pub(crate) fn plan(self, cluster: &str, launch_tags: &Pairs) -> Result<Plan> {
        let Self { mut subnet_ids, tag_specifications, user_data, mut rest } = self;
        rest.retain(|key, value| !OURS.contains(&key.as_str()) && !value.is_null());
        if !rest.contains_key("ImageId") && !rest.contains_key("LaunchTemplate") {
            return Err(Error::invalid_config(
                "the node type's config needs an `ImageId` or a `LaunchTemplate`",
            ));
        }
        // An interface names its own subnet and groups. Ray copies them to the top, where EC2 refuses them.
        if rest.contains_key("NetworkInterfaces") {
            rest.remove("SecurityGroupIds");
            subnet_ids.clear();
        }
        if !subnet_ids.is_empty() {
            rest.remove("SubnetId");
        }
        if let Some(text) = user_data {
            rest.insert("UserData".to_owned(), base64::engine::general_purpose::STANDARD.encode(text).into());
        }

        // As for Ray, the config's tags win over the launch's. Neither moves a node to another cluster.
        let mut own = vec![pair(tags::CLUSTER, cluster)];
        own.extend(tags::to_stored(launch_tags)?);
        let mut others = Vec::new();
        for TagSpecification { resource_type, tags: given } in tag_specifications {
            let given = given.into_iter().map(|tag| (tag.key, tag.value));
            match resource_type.as_str() {
                "instance" => tags::merge(&mut own, given.filter(|(key, _)| key != tags::CLUSTER)),
                _ => others.push((resource_type, given.collect())),
            }
        }
        let specification = |(kind, tags): (String, Pairs)| {
            let tags: Value = tags.iter().map(|(key, value)| json!({"Key": key, "Value": value})).collect();
            json!({"ResourceType": kind, "Tags": tags})
        };
        let specifications =
            [("instance".to_owned(), own.clone())].into_iter().chain(others).map(specification);
        rest.insert("TagSpecifications".to_owned(), specifications.collect());

        let mut parameters = Pairs::new();
        flatten("", &rest.into(), &mut parameters);
        let subnets =
            if subnet_ids.is_empty() { vec![None] } else { subnet_ids.into_iter().map(Some).collect() };
        Ok(Plan { parameters, tags: own, subnets })
    }
}

/// A list goes by the singular of its name, but for these.
fn list_name<'a>(parent: &str, name: &'a str) -> &'a str {
    match (parent.starts_with("NetworkInterface."), name) {
        (true, "Groups") => "SecurityGroupId",
        (true, "Ipv6Addresses" | "PrivateIpAddresses") => name,
        _ if name.ends_with("sses") || name.ends_with("xes") => &name[..name.len() - 2],
        _ => name.strip_suffix('s').unwrap_or(name),
    }
}

fn flatten(path: &str, value: &Value, parameters: &mut Pairs) {
    match value {
        Value::Null => {}
        Value::String(text) => parameters.push(pair(path, text)),
        Value::Bool(_) | Value::Number(_) => parameters.push(pair(path, value.to_string())),
        Value::Array(items) => {
            for (item, number) in items.iter().zip(1..) {
                flatten(&format!("{path}.{number}"), item, parameters);
            }
        }
        Value::Object(members) => {
            for (name, member) in members {
                let name = if member.is_array() { list_name(path, name) } else { name };
                flatten(
                    &if path.is_empty() { name.to_owned() } else { format!("{path}.{name}") },
                    member,
                    parameters,
                );
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plan(config: Value) -> Plan {
        NodeConfig::deserialize(config)
            .unwrap()
            .plan("mine", &vec![pair("a", "launch"), pair("b", "launch")])
            .unwrap()
    }

    #[test]
    fn the_configs_tags_win_but_cannot_change_the_cluster() {
        let tags = json!([{"Key": "a", "Value": "config"}, {"Key": tags::CLUSTER, "Value": "theirs"}]);
        let plan = plan(
            json!({"ImageId": "ami-1", "TagSpecifications": [{"ResourceType": "instance", "Tags": tags}]}),
        );
        assert_eq!(plan.tags, [pair(tags::CLUSTER, "mine"), pair("b", "launch"), pair("a", "config")]);
    }

    #[test]
    fn a_network_interface_decides_the_subnet_and_groups() {
        let plan = plan(json!({
            "ImageId": "ami-1",
            "SubnetIds": ["subnet-1"],
            "SecurityGroupIds": ["sg-1"],
            "NetworkInterfaces": [{"Groups": ["sg-1"]}],
        }));
        assert_eq!(plan.subnets, [None]);
        let groups: Vec<_> = plan.parameters.iter().filter(|(_, value)| value == "sg-1").collect();
        assert_eq!(groups, [&pair("NetworkInterface.1.SecurityGroupId.1", "sg-1")]);
    }
}
