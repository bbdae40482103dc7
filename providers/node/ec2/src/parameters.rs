//! Turns Ray's `node_config`, which is boto3's arguments to RunInstances, into EC2's query parameters.

use base64::Engine;
use nodeferry_sdk::{Error, Pairs, Result, Value, json};
use serde::Deserialize;
use serde_json::Map;

use crate::api::pair;
use crate::tags;

/// Set for each request, whatever the config says.
const OURS: [&str; 5] = ["Action", "ClientToken", "MaxCount", "MinCount", "Version"];
const SPOT_TYPE: &str = "InstanceMarketOptions.SpotOptions.SpotInstanceType";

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
        let Self {
            mut subnet_ids,
            tag_specifications,
            user_data,
            mut rest,
        } = self;
        rest.retain(|key, value| !OURS.contains(&key.as_str()) && !value.is_null());
        if !rest.contains_key("ImageId") && !rest.contains_key("LaunchTemplate") {
            return Err(Error::invalid_config(
                "the node type's config needs an `ImageId` or a `LaunchTemplate`",
            ));
        }
        if rest
            .get("ImageId")
            .is_some_and(|image| image == "latest_dlami")
        {
            return Err(Error::invalid_config(
                "`ImageId: latest_dlami` is Ray's own word, and no image is looked up here. Write an id such as ami-0123",
            ));
        }
        if let Some(interfaces) = rest
            .get("NetworkInterfaces")
            .filter(|list| !items(list).is_empty())
        {
            check_interfaces(
                items(interfaces),
                &subnet_ids,
                rest.get("SecurityGroupIds").map(items).unwrap_or_default(),
            )?;
            // Ray copies the interfaces' subnets and groups to the top, where EC2 refuses them.
            rest.remove("SecurityGroupIds");
            subnet_ids.clear();
        }
        if !subnet_ids.is_empty() {
            rest.remove("SubnetId");
        }
        if let Some(text) = user_data {
            rest.insert(
                "UserData".to_owned(),
                base64::engine::general_purpose::STANDARD
                    .encode(text)
                    .into(),
            );
        }

        // As for Ray, the config's tags win over the launch's. Neither moves a node to another cluster.
        let mut own = vec![pair(tags::CLUSTER, cluster)];
        own.extend(tags::to_stored(launch_tags)?);
        let mut others = Vec::new();
        for TagSpecification {
            resource_type,
            tags: given,
        } in tag_specifications
        {
            let given = given.into_iter().map(|tag| (tag.key, tag.value));
            match resource_type.as_str() {
                "instance" => tags::merge(&mut own, given.filter(|(key, _)| key != tags::CLUSTER)),
                _ => others.push((resource_type, given.collect())),
            }
        }
        let specification = |(kind, tags): (String, Pairs)| {
            let tags: Value = tags
                .iter()
                .map(|(key, value)| json!({"Key": key, "Value": value}))
                .collect();
            json!({"ResourceType": kind, "Tags": tags})
        };
        let specifications = [("instance".to_owned(), own.clone())]
            .into_iter()
            .chain(others)
            .map(specification);
        rest.insert("TagSpecifications".to_owned(), specifications.collect());

        let mut parameters = Pairs::new();
        flatten("", &rest.into(), &mut parameters);
        if parameters
            .iter()
            .any(|(name, value)| name == SPOT_TYPE && value.eq_ignore_ascii_case("persistent"))
        {
            return Err(Error::invalid_config(format!(
                "a persistent spot request would replace each instance that is terminated. Remove `{SPOT_TYPE}`, \
                 or make it `one-time`"
            )));
        }
        let subnets = if subnet_ids.is_empty() {
            vec![None]
        } else {
            subnet_ids.into_iter().map(Some).collect()
        };
        Ok(Plan {
            parameters,
            tags: own,
            subnets,
        })
    }
}

fn items(list: &Value) -> &[Value] {
    list.as_array().map(Vec::as_slice).unwrap_or_default()
}

/// EC2 gives an interface that names no subnet or group those of the default VPC.
fn check_interfaces(interfaces: &[Value], subnets: &[String], groups: &[Value]) -> Result<()> {
    let names =
        |interface: &Value, key: &str| interface[key].as_str().is_some_and(|id| !id.is_empty());
    let is_placed = |interface: &Value| {
        names(interface, "NetworkInterfaceId")
            || names(interface, "SubnetId") && !items(&interface["Groups"]).is_empty()
    };
    if !interfaces.iter().all(is_placed) {
        return Err(Error::invalid_config(
            "each of `NetworkInterfaces` needs its own `SubnetId` and `Groups`: `SubnetIds` and \
             `SecurityGroupIds` do not apply to it",
        ));
    }
    let has_subnet = |subnet: &String| {
        interfaces
            .iter()
            .any(|interface| interface["SubnetId"] == *subnet)
    };
    let has_group = |group: &Value| {
        interfaces
            .iter()
            .any(|interface| items(&interface["Groups"]).contains(group))
    };
    if !subnets.iter().all(has_subnet) || !groups.iter().all(has_group) {
        return Err(Error::invalid_config(
            "`SubnetIds` or `SecurityGroupIds` names one that none of `NetworkInterfaces` does, so it would not \
             be used. Move it to an interface, or remove it",
        ));
    }
    Ok(())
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
                let name = if member.is_array() {
                    list_name(path, name)
                } else {
                    name
                };
                flatten(
                    &if path.is_empty() {
                        name.to_owned()
                    } else {
                        format!("{path}.{name}")
                    },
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
        let tags =
            json!([{"Key": "a", "Value": "config"}, {"Key": tags::CLUSTER, "Value": "theirs"}]);
        let plan = plan(
            json!({"ImageId": "ami-1", "TagSpecifications": [{"ResourceType": "instance", "Tags": tags}]}),
        );
        assert_eq!(
            plan.tags,
            [
                pair(tags::CLUSTER, "mine"),
                pair("b", "launch"),
                pair("a", "config")
            ]
        );
    }

    #[test]
    fn a_network_interface_decides_the_subnet_and_groups() {
        let plan = plan(json!({
            "ImageId": "ami-1",
            "SubnetIds": ["subnet-1"],
            "SecurityGroupIds": ["sg-1"],
            "NetworkInterfaces": [{"SubnetId": "subnet-1", "Groups": ["sg-1"]}],
        }));
        assert_eq!(plan.subnets, [None]);
        let groups: Vec<_> = plan
            .parameters
            .iter()
            .filter(|(_, value)| value == "sg-1")
            .collect();
        assert_eq!(
            groups,
            [&pair("NetworkInterface.1.SecurityGroupId.1", "sg-1")]
        );
    }

    /// Why a config with these keys is invalid.
    fn fault(mut config: Value) -> Option<String> {
        config["ImageId"] = "ami-1".into();
        let error = NodeConfig::deserialize(config)
            .unwrap()
            .plan("mine", &Pairs::new())
            .err()?;
        assert_eq!(error.kind, nodeferry_sdk::ErrorKind::InvalidConfig);
        Some(error.message)
    }

    #[test]
    fn no_subnet_or_group_is_dropped_for_an_interface_that_lacks_it() {
        let whole = json!({"SubnetId": "subnet-1", "Groups": ["sg-1"]});
        for (config, cause) in [
            (
                json!({"NetworkInterfaces": [{"Groups": ["sg-1"]}], "SubnetIds": ["subnet-1"]}),
                "its own",
            ),
            (
                json!({"NetworkInterfaces": [whole, {"SubnetId": "subnet-1", "Groups": []}]}),
                "its own",
            ),
            (
                json!({"NetworkInterfaces": [whole], "SubnetIds": ["subnet-2"]}),
                "not be used",
            ),
            (
                json!({"NetworkInterfaces": [whole], "SecurityGroupIds": ["sg-2"]}),
                "not be used",
            ),
        ] {
            assert!(
                fault(config.clone()).is_some_and(|fault| fault.contains(cause)),
                "{config}"
            );
        }
        assert_eq!(
            fault(json!({"NetworkInterfaces": [{"NetworkInterfaceId": "eni-1"}]})),
            None
        );
        let none =
            plan(json!({"ImageId": "ami-1", "NetworkInterfaces": [], "SubnetIds": ["subnet-1"]}));
        assert_eq!(none.subnets, [Some("subnet-1".to_owned())]);
    }

    #[test]
    fn a_persistent_spot_request_is_refused() {
        let spot = |kind: &str| {
            fault(json!({"InstanceMarketOptions": {"SpotOptions": {"SpotInstanceType": kind}}}))
        };
        assert!(spot("persistent").unwrap().contains("`one-time`"));
        assert_eq!(spot("one-time"), None);
    }
}
