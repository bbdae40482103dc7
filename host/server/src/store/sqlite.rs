//! The store in one SQLite file.

use std::fs::File;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use nodeferry_base::{Error, Result};
use nodeferry_runtime::Snapshot;
use rusqlite::{Connection, OptionalExtension, Transaction, TransactionBehavior, params};
use serde::Serialize;
use tokio::sync::Mutex;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::fault::Fault;
use super::rows::{known_tenants, records};
use super::{KnownTenants, StateKey, Store, folder, schema};
use crate::audit::entry::{Class, Entry, Numbered, Query};
use crate::store::record::{Abandoned, ClusterRecord, PluginRecord};
use crate::token::{Hash, Token};

/// A plugin chooses its own name, so one that kept changing it could else fill the disk.
const MOST_STATES_OF_A_CLUSTER: u32 = 8;
const LONGEST_QUEUE: Duration = Duration::from_secs(20);

pub(crate) struct Sqlite {
    main: Worker,
    /// A provider may read its state on every call.
    states: Worker,
    /// Every request waits for these reads, so they must not queue behind a write or a large read.
    tokens: Worker,
    _claim: Option<File>,
}

impl Sqlite {
    /// Makes the database if there is none. No other server can use the folder while this lives.
    pub(crate) async fn open_for_server(folder: &Path) -> Result<Arc<dyn Store>> {
        Self::connect(folder, true).await
    }

    /// The same, beside any server.
    pub(crate) async fn open(folder: &Path) -> Result<Arc<dyn Store>> {
        Self::connect(folder, false).await
    }

    pub(crate) fn exists(folder: &Path) -> bool {
        folder::existing(folder).is_ok()
    }

    /// For a command that has nothing to do in a new database, where a slip in `--state` would hide.
    pub(crate) async fn open_existing(folder: &Path) -> Result<Arc<dyn Store>> {
        folder::existing(folder)?;
        Self::open(folder).await
    }

    async fn connect(folder: &Path, is_server: bool) -> Result<Arc<dyn Store>> {
        let folder = folder.to_owned();
        let open = move || {
            let (path, _setting_up) = folder::prepare(&folder)?;
            let _claim = is_server.then(|| folder::claim(&folder)).transpose()?;
            let worker = || Worker::open(&path).map_err(|fault| fault.of(&path));
            Ok::<_, Error>(Self {
                main: worker()?,
                states: worker()?,
                tokens: worker()?,
                _claim,
            })
        };
        Ok(Arc::new(spawn_blocking(open).await??))
    }
}

/// A connection. Callers queue for it as tasks, and only the one whose turn it is takes a thread.
struct Worker(Arc<Mutex<Connection>>);

impl Worker {
    fn open(path: &Path) -> Result<Self, Fault> {
        let mut connection = folder::connect(path)?;
        connection.execute_batch(
            "PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL; PRAGMA journal_size_limit = 8388608",
        )?;
        schema::migrate(&mut connection, schema::MIGRATIONS)?;
        Ok(Self(Arc::new(Mutex::new(connection))))
    }

    async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&mut Connection) -> Result<T, Fault> + Send + 'static,
    ) -> Result<T> {
        let shared = Arc::clone(&self.0);
        // A task of its own: a caller that is not polled when its turn comes would hold up all others.
        let in_turn = async move {
            match timeout(LONGEST_QUEUE, shared.lock_owned()).await {
                Ok(mut connection) => spawn_blocking(move || work(&mut connection)).await,
                Err(_) => Ok(Err(Fault::Busy)),
            }
        };
        let outcome = tokio::spawn(in_turn).await??;
        outcome.map_err(|fault| Error::from(fault).context("the server's database"))
    }

    async fn write<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Transaction) -> Result<T, Fault> + Send + 'static,
    ) -> Result<T> {
        self.run(|connection| {
            let transaction =
                connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
            let outcome = work(&transaction)?;
            transaction.commit()?;
            Ok(outcome)
        })
        .await
    }
}

fn encode(record: &impl Serialize) -> Result<String, Fault> {
    Ok(serde_json::to_string(record)?)
}

#[async_trait]
impl Store for Sqlite {
    async fn tenants(&self) -> Result<KnownTenants> {
        self.main.run(|db| known_tenants(db)).await
    }

    async fn set_tenants(&self, names: Vec<String>) -> Result<()> {
        let set = move |db: &Transaction| {
            db.execute("UPDATE tenants SET removed = 1", [])?;
            db.execute(
                "REPLACE INTO tenants SELECT value, 0 FROM json_each(?)",
                [encode(&names)?],
            )?;
            Ok(())
        };
        self.main.write(set).await
    }

    async fn clusters(&self, tenant: &str) -> Result<Vec<(String, ClusterRecord)>> {
        let sql =
            "SELECT '[' || json_quote(name) || ',' || record || ']' FROM clusters WHERE tenant = ?";
        let key = [tenant.to_owned()];
        self.main.run(|db| records(db, sql, key)).await
    }

    async fn set_cluster(
        &self,
        tenant: &str,
        name: &str,
        record: Option<&ClusterRecord>,
    ) -> Result<()> {
        let tenant = tenant.to_owned();
        let name = name.to_owned();
        let record = record.map(encode).transpose()?;
        let set = move |db: &Transaction| {
            match record {
                Some(record) => db.execute(
                    "REPLACE INTO clusters VALUES (?, ?, ?)",
                    [tenant, name, record],
                ),
                None => {
                    db.execute(
                        "DELETE FROM states WHERE tenant = ?1 AND cluster = ?2
                         AND NOT EXISTS (SELECT 1 FROM abandoned WHERE tenant = ?1 AND cluster = ?2)",
                        [&tenant, &name],
                    )?;
                    db.execute(
                        "DELETE FROM clusters WHERE tenant = ? AND name = ?",
                        [tenant, name],
                    )
                }
            }?;
            Ok(())
        };
        self.main.write(set).await
    }

    async fn abandoned(&self, tenant: &str) -> Result<Vec<Abandoned>> {
        let key = [tenant.to_owned()];
        self.main
            .run(|db| records(db, "SELECT record FROM abandoned WHERE tenant = ?", key))
            .await
    }

    async fn set_abandoned(&self, tenant: &str, all: Vec<Abandoned>) -> Result<()> {
        let tenant = tenant.to_owned();
        let set = move |db: &Transaction| {
            db.execute("DELETE FROM abandoned WHERE tenant = ?", [&tenant])?;
            for left in &all {
                db.execute(
                    "INSERT INTO abandoned VALUES (?, ?, ?)",
                    [&tenant, &left.cluster, &encode(left)?],
                )?;
            }
            Ok(())
        };
        self.main.write(set).await
    }

    async fn state(
        &self,
        StateKey {
            tenant,
            cluster,
            plugin,
        }: StateKey,
    ) -> Result<Snapshot> {
        let sql =
            "SELECT revision, value FROM states WHERE tenant = ? AND cluster = ? AND plugin = ?";
        let read = move |db: &mut Connection| {
            let row = db
                .prepare_cached(sql)?
                .query_row([tenant, cluster, plugin], |row| row.try_into());
            let (revision, value): (i64, _) = row.optional()?.unwrap_or_default();
            Ok(Snapshot {
                revision: revision.cast_unsigned(),
                value,
            })
        };
        self.states.run(read).await
    }

    async fn swap_state(&self, key: StateKey, revision: u64, value: Vec<u8>) -> Result<bool> {
        let StateKey {
            tenant,
            cluster,
            plugin,
        } = key;
        let swap = move |db: &Transaction| {
            let swapped = db.execute(
                "REPLACE INTO states SELECT tenant, name, ?3, ?4 + 1, ?5 FROM clusters
                 WHERE tenant = ?1 AND name = ?2 AND ?4 =
                 ifnull((SELECT revision FROM states WHERE tenant = ?1 AND cluster = ?2 AND plugin = ?3), 0)",
                params![tenant, cluster, plugin, revision.cast_signed(), value],
            )?;
            db.execute(
                "DELETE FROM states WHERE rowid IN
                 (SELECT rowid FROM states WHERE tenant = ? AND cluster = ? ORDER BY rowid DESC LIMIT -1 OFFSET ?)",
                params![tenant, cluster, MOST_STATES_OF_A_CLUSTER],
            )?;
            Ok(swapped > 0)
        };
        self.main.write(swap).await
    }

    async fn plugins(&self, tenant: &str) -> Result<Vec<PluginRecord>> {
        let key = [tenant.to_owned()];
        self.main
            .run(|db| records(db, "SELECT record FROM plugins WHERE tenant = ?", key))
            .await
    }

    async fn set_plugin(
        &self,
        tenant: &str,
        record: &PluginRecord,
        component: Option<Vec<u8>>,
    ) -> Result<()> {
        let tenant = tenant.to_owned();
        let record = record.clone();
        let set = move |db: &Transaction| {
            let tenant = &tenant;
            let name = &record.name;
            let digests: Vec<_> = record
                .versions
                .iter()
                .map(|version| &version.digest)
                .collect();
            match digests[..] {
                [] => db.execute(
                    "DELETE FROM plugins WHERE tenant = ? AND name = ?",
                    [tenant, name],
                ),
                _ => db.execute(
                    "REPLACE INTO plugins VALUES (?, ?, ?)",
                    [tenant, name, &encode(&record)?],
                ),
            }?;
            if let Some((digest, bytes)) = digests.last().zip(component) {
                db.execute(
                    "REPLACE INTO components VALUES (?, ?, ?, ?)",
                    params![tenant, name, digest, bytes],
                )?;
            }
            db.execute(
                "DELETE FROM components
                 WHERE tenant = ? AND name = ? AND digest NOT IN (SELECT value FROM json_each(?))",
                [tenant, name, &encode(&digests)?],
            )?;
            Ok(())
        };
        self.main.write(set).await
    }

    async fn component(&self, tenant: &str, name: &str, digest: &str) -> Result<Vec<u8>> {
        let sql = "SELECT bytes FROM components WHERE tenant = ? AND name = ? AND digest = ?";
        let key = [tenant, name, digest].map(str::to_owned);
        self.main
            .run(|db| Ok(db.query_row(sql, key, |row| row.get(0))?))
            .await
    }

    async fn tokens(&self) -> Result<Vec<(Hash, Token)>> {
        let read = |db: &mut Connection| {
            let mut statement =
                db.prepare_cached("SELECT hash, record FROM tokens ORDER BY rowid")?;
            let rows = statement.query_map([], |row| <(Hash, String)>::try_from(row))?;
            rows.map(|row| {
                Ok(row
                    .map(|(hash, text)| serde_json::from_str(&text).map(|token| (hash, token)))??)
            })
            .collect()
        };
        self.tokens.run(read).await
    }

    async fn token(&self, hash: Hash) -> Result<Option<Token>> {
        let sql = "SELECT record FROM tokens WHERE hash = ?";
        Ok(self
            .tokens
            .run(move |db| records(db, sql, [hash]))
            .await?
            .pop())
    }

    async fn add_token(&self, hash: Hash, token: &Token) -> Result<()> {
        let row = (token.id.clone(), hash, encode(token)?);
        self.main
            .write(|db| {
                Ok(db
                    .execute("INSERT INTO tokens VALUES (?, ?, ?)", row)
                    .map(drop)?)
            })
            .await
    }

    async fn remove_token(&self, id: &str) -> Result<Option<Token>> {
        let sql = "DELETE FROM tokens WHERE id = ? RETURNING record";
        let key = [id.to_owned()];
        Ok(self.main.write(|db| records(db, sql, key)).await?.pop())
    }

    async fn update_token(&self, token: &Token) -> Result<()> {
        let sql = "UPDATE tokens SET record = ? WHERE id = ?";
        let row = [encode(token)?, token.id.clone()];
        self.main
            .write(|db| Ok(db.execute(sql, row).map(drop)?))
            .await
    }

    async fn token_revision(&self) -> Result<i64> {
        let sql = "SELECT count FROM token_revision";
        self.tokens
            .run(|db| Ok(db.prepare_cached(sql)?.query_row([], |row| row.get(0))?))
            .await
    }

    async fn add_audit(&self, entries: Vec<(Class, Entry)>, most: u32) -> Result<()> {
        let add = move |db: &Transaction| {
            let mut insert = db.prepare_cached(
                "INSERT INTO audit (tenant, class, expires, record, serial, place)
                 VALUES (?1, ?2, unixepoch() + ?3, ?4,
                         (SELECT ifnull(max(serial), 0) + 1 FROM audit WHERE tenant = ?1),
                         (SELECT ifnull(max(place), 0) + 1 FROM audit WHERE tenant = ?1 AND class = ?2))
                 RETURNING place",
            )?;
            // Two for each one that is added, so that a surplus shrinks and no write takes long.
            let mut trim = db.prepare_cached(
                "DELETE FROM audit WHERE place <= ?3 AND expires <= unixepoch()
                 AND id IN (SELECT id FROM audit WHERE tenant = ?1 AND class = ?2 ORDER BY place LIMIT 2)",
            )?;
            for (class, entry) in entries {
                let tenant = entry.tenant.as_deref().unwrap_or_default();
                let row = (
                    tenant,
                    class.name(),
                    class.least_life().as_secs().cast_signed(),
                    encode(&entry)?,
                );
                let place: i64 = insert.query_row(row, |row| row.get(0))?;
                trim.execute((tenant, class.name(), place - i64::from(most)))?;
            }
            Ok(())
        };
        self.main.write(add).await
    }

    async fn audit(&self, query: Query) -> Result<Vec<Numbered>> {
        let (key, whose) = match query.tenant {
            Some(_) => ("serial", "tenant = ?1"),
            None => ("id", "?1 IS NULL"),
        };
        let order = if query.after.is_some() { "ASC" } else { "DESC" };
        let sql = format!(
            "SELECT json_set(record, '$.id', id) FROM
             (SELECT id, record FROM audit WHERE {whose} AND id > ?2 ORDER BY {key} {order} LIMIT ?3)
             ORDER BY id"
        );
        let params = (
            query.tenant.clone(),
            query.after.unwrap_or(0),
            query.limit(),
        );
        self.main.run(move |db| records(db, &sql, params)).await
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn audit_entry_pushes_out_only_its_own_tenants_of_its_class_and_no_recent_change() {
        let folder = tempfile::tempdir().unwrap();
        let store = Sqlite::open(folder.path()).await.unwrap();
        for (tenant, class, targets) in [
            ("blue", Class::Refusal, "b"),
            ("red", Class::Change, "XYZ"),
            ("red", Class::File, "f"),
            ("red", Class::Refusal, "123"),
        ] {
            let entry = |target: char| {
                (
                    class,
                    Entry {
                        tenant: Some(tenant.into()),
                        ..Entry::new("", &target.to_string())
                    },
                )
            };
            store
                .add_audit(targets.chars().map(entry).collect(), 2)
                .await
                .unwrap();
        }
        let kept = store.audit(Query::default()).await.unwrap();
        assert_eq!(
            kept.iter()
                .map(|kept| kept.entry.target.as_str())
                .collect::<String>(),
            "bXYZf23"
        );
    }
}
