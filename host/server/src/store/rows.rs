//! Reads rows of the database as values.

use super::KnownTenants;
use super::fault::Fault;
use nodeferry_base::Result;
use rusqlite::{Connection, Params};
use serde::de::DeserializeOwned;
use std::collections::BTreeSet;

/// Decodes the first column of each row.
pub(super) fn records<T: DeserializeOwned>(
    db: &Connection,
    sql: &str,
    params: impl Params,
) -> Result<Vec<T>, Fault> {
    let mut statement = db.prepare_cached(sql)?;
    let texts = statement.query_map(params, |row| row.get::<_, String>(0))?;
    texts
        .map(|text| Ok(serde_json::from_str(&text?)?))
        .collect()
}

pub(super) fn known_tenants(db: &Connection) -> Result<KnownTenants, Fault> {
    let names = |removed: bool| {
        let sql = "SELECT json_quote(name) FROM tenants WHERE removed = ?";
        records(db, sql, [removed]).map(BTreeSet::from_iter)
    };
    Ok(KnownTenants {
        in_force: names(false)?,
        removed: names(true)?,
    })
}
