//! Reads the tenants file: lays each tenant over the defaults, and checks them all together.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use nodeferry_base::{Environment, Result};
use nodeferry_cluster::config::document::{self, Fault, Item, LARGEST_FILE, Value};
use nodeferry_cluster::place::real_path;
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::Rights;
use super::apart::Claims;
use super::written::{ServerSide, Terms};

const VERSION: u32 = 1;
const PLACEHOLDER: &str = "{tenant}";
/// Any other key of a tenant's replaces the default whole: half of a grant or an identity means nothing.
const MERGED_BY_KEY: [&str; 2] = ["limits", "quotas"];

type Mapping = BTreeMap<String, IgnoredAny>;

/// The file's shape. A tenant's terms can be read only once its name and the defaults are in them.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Outline {
    #[serde(default, rename = "version")]
    _version: IgnoredAny,
    #[serde(default, rename = "defaults")]
    _defaults: Mapping,
    tenants: BTreeMap<Name, Mapping>,
}

/// Fit for a namespace, a folder and a bucket's key alike.
#[derive(PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(try_from = "String")]
struct Name(String);

impl TryFrom<String> for Name {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let is_plain = text
            .bytes()
            .all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'));
        if is_plain && (1..=63).contains(&text.len()) && text.trim_matches('-') == text {
            return Ok(Self(text));
        }
        Err(format!(
            "`{text}` cannot name a tenant. Use up to 63 lower-case letters, digits and `-`, and start and \
             end with a letter or digit"
        ))
    }
}

/// Each tenant's rights, or else what is missing of the files and variables that its terms name.
pub(crate) type TenantRights = BTreeMap<String, Result<Rights>>;

/// `state` is the server's state folder, and `guarded` are the files that its
/// flags name, which no tenant may reach either. Blocks, and writes nothing.
pub(crate) fn read(
    file: &Path,
    state: &Path,
    guarded: &[&PathBuf],
    server: &Environment,
) -> Result<TenantRights> {
    let file = server.path(file);
    let beside = server.within(file.parent().unwrap_or(&file));
    let side = ServerSide {
        server,
        beside,
        state: real_path(&server.path(state)),
        missed: false.into(),
    };
    let shown = file.strip_prefix(server.current_folder()).unwrap_or(&file);
    let mut claims = Claims::default();
    // Whoever can write the program or its compiled plugins runs code as the server.
    let code = std::env::current_exe()
        .into_iter()
        .chain(server.cache_home());
    let account = server
        .kubeconfigs()
        .into_iter()
        .chain(server.home().map(Path::to_owned));
    guarded
        .iter()
        .chain([&&side.state])
        .for_each(|path| claims.reserve(path));
    code.chain(account).for_each(|path| claims.reserve(&path));
    let tenants = read_tenants(&file, &side, claims).map_err(|fault| fault.in_file(shown))?;
    Ok(tenants
        .into_iter()
        .map(|(name, rights)| (name, rights.map_err(|fault| fault.in_file(shown))))
        .collect())
}

fn read_tenants(
    file: &Path,
    side: &ServerSide,
    mut claims: Claims,
) -> Result<BTreeMap<String, Result<Rights, Fault>>, Fault> {
    let document = parse(document::read_text(file, LARGEST_FILE).map_err(Fault::new)?)?;
    document.check_version(VERSION)?;
    let Outline { tenants: names, .. } = document.decode()?;

    let mut tenants = BTreeMap::new();
    for Name(name) in names.into_keys() {
        let Some(own) = document
            .get("tenants")
            .and_then(|tenants| tenants.get(&name))
        else {
            continue;
        };
        let mut item = laid_over(own, document.get("defaults"), &MERGED_BY_KEY);
        fill_in(&mut item, &name);
        let rights = read_tenant(&name, item, side, &mut claims);
        match rights.map_err(|fault| fault.under(&name).under("tenants")) {
            Err(fault) if !side.missed.take() => return Err(fault),
            rights => tenants.insert(name, rights),
        };
    }
    claims.check()?;
    Ok(tenants)
}

fn parse(text: String) -> Result<Item, Fault> {
    document::parse(text.clone()).map_err(|mut fault| {
        if (1..)
            .zip(text.lines())
            .any(|(line, text)| fault.line == Some(line) && text.contains(PLACEHOLDER))
        {
            fault.message += ". Text with {tenant} in it may need quotes";
        }
        fault
    })
}

fn read_tenant(
    name: &str,
    item: Item,
    side: &ServerSide,
    claims: &mut Claims,
) -> Result<Rights, Fault> {
    let (item, included) = match item.clone().expanded(&side.beside) {
        Ok(expanded) => expanded,
        Err(fault) => {
            side.missed.set(true);
            let item = with_stand_ins(item, name);
            item.decode()
                .into_iter()
                .for_each(|terms| claims.add(name, &item, &terms, side));
            return Err(fault);
        }
    };
    for file in included
        .iter()
        .filter_map(|source| source.strip_prefix("$file "))
    {
        claims.reserve(&side.beside.path(file.as_ref()));
    }
    let terms: Terms = item.decode()?;
    claims.add(name, &item, &terms, side);
    let rights = terms
        .rights(name, side)
        .map_err(|(key, message)| item.fault(key, message))?;
    rights
        .bounds
        .iter()
        .flat_map(|bounds| &bounds.server_files)
        .for_each(|file| claims.reserve(file));
    Ok(rights)
}

/// Puts the tenant's name in place of each `{$file}` and `{$env}`, so that the rest of its terms can be read.
fn with_stand_ins(item: Item, name: &str) -> Item {
    let value = match item.value {
        _ if item.get("$file").or(item.get("$env")).is_some() => Value::Text(name.to_owned()),
        Value::List(items) => Value::List(
            items
                .into_iter()
                .map(|item| with_stand_ins(item, name))
                .collect(),
        ),
        Value::Map(entries) => Value::Map(
            entries
                .into_iter()
                .map(|(key, item)| (key, with_stand_ins(item, name)))
                .collect(),
        ),
        other => other,
    };
    Item {
        line: item.line,
        value,
    }
}

fn laid_over(own: &Item, defaults: Option<&Item>, merged_by_key: &[&str]) -> Item {
    let Some(defaults) = defaults.filter(|_| matches!(own.value, Value::Null | Value::Map(_)))
    else {
        return own.clone();
    };
    let is_inherited =
        |(key, _): &&(Item, Item)| key.text().is_none_or(|key| own.get(key).is_none());
    let merged = |(key, value): &(Item, Item)| {
        let below = key
            .text()
            .filter(|key| merged_by_key.contains(key))
            .and_then(|key| defaults.get(key));
        (key.clone(), laid_over(value, below, &[]))
    };
    let inherited = defaults.entries().iter().filter(is_inherited).cloned();
    Item {
        line: own.line,
        value: Value::Map(inherited.chain(own.entries().iter().map(merged)).collect()),
    }
}

fn fill_in(item: &mut Item, name: &str) {
    // Without quotes, YAML takes the placeholder for a mapping.
    if item.entries().len() == 1
        && item
            .get("tenant")
            .is_some_and(|item| matches!(item.value, Value::Null))
    {
        item.value = Value::Text(PLACEHOLDER.to_owned());
    }
    match &mut item.value {
        Value::Text(text) => *text = text.replace(PLACEHOLDER, name),
        Value::List(items) => items.iter_mut().for_each(|item| fill_in(item, name)),
        Value::Map(entries) => entries.iter_mut().for_each(|(_, item)| fill_in(item, name)),
        Value::Null | Value::Bool(_) | Value::Number(_) => {}
    }
}
