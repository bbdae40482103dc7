//! The tables, and the steps from each version of them to the next.

use rusqlite::{Connection, TransactionBehavior};

use super::fault::Fault;

/// "NFRY", which tells our database from any other.
const APPLICATION: i32 = 0x4e46_5259;

/// The schema's version is the number of these that have run. Add to the end, and change none that
/// was released. A `record` is JSON: a change to its shape that an older release would misread
/// needs a step too.
pub(super) const MIGRATIONS: &[&str] = &[
    "
    CREATE TABLE clusters (
        tenant TEXT NOT NULL, name TEXT NOT NULL, record TEXT NOT NULL,
        PRIMARY KEY (tenant, name)
    ) STRICT;
    CREATE TABLE states (
        tenant TEXT NOT NULL, cluster TEXT NOT NULL, plugin TEXT NOT NULL,
        revision INTEGER NOT NULL, value BLOB NOT NULL,
        PRIMARY KEY (tenant, cluster, plugin)
    ) STRICT;
    CREATE TABLE plugins (
        tenant TEXT NOT NULL, name TEXT NOT NULL, record TEXT NOT NULL,
        PRIMARY KEY (tenant, name)
    ) STRICT;
    CREATE TABLE components (
        tenant TEXT NOT NULL, name TEXT NOT NULL, digest TEXT NOT NULL, bytes BLOB NOT NULL,
        PRIMARY KEY (tenant, name, digest)
    ) STRICT;
    CREATE TABLE tokens (id TEXT PRIMARY KEY, hash BLOB NOT NULL UNIQUE, record TEXT NOT NULL) STRICT;
    CREATE TABLE revocations (count INTEGER NOT NULL) STRICT;
    INSERT INTO revocations VALUES (0);
    CREATE TRIGGER revoked AFTER DELETE ON tokens BEGIN UPDATE revocations SET count = count + 1; END;
    CREATE TABLE audit (
        id INTEGER PRIMARY KEY AUTOINCREMENT, tenant TEXT NOT NULL, serial INTEGER NOT NULL,
        record TEXT NOT NULL, UNIQUE (tenant, serial)
    ) STRICT;
",
    "
    ALTER TABLE revocations RENAME TO token_revision;
    CREATE TRIGGER created AFTER INSERT ON tokens BEGIN UPDATE token_revision SET count = count + 1; END;
    CREATE TRIGGER changed AFTER UPDATE ON tokens BEGIN UPDATE token_revision SET count = count + 1; END;
    ALTER TABLE audit ADD class TEXT NOT NULL DEFAULT 'change';
    ALTER TABLE audit ADD place INTEGER NOT NULL DEFAULT 0;
    ALTER TABLE audit ADD expires INTEGER NOT NULL DEFAULT 0;
    UPDATE audit SET place = serial, expires = unixepoch('now', '30 days');
    CREATE INDEX audit_by_class ON audit (tenant, class, place);
    CREATE TABLE tenants (name TEXT PRIMARY KEY, removed INTEGER NOT NULL) STRICT;
    INSERT INTO tenants SELECT tenant, 0 FROM clusters UNION SELECT tenant, 0 FROM plugins
        UNION SELECT tenant, 0 FROM audit WHERE tenant != '' AND record ->> 'token' IS NOT NULL;
    CREATE TABLE abandoned (tenant TEXT NOT NULL, cluster TEXT NOT NULL, record TEXT NOT NULL) STRICT;
    CREATE INDEX abandoned_by_tenant ON abandoned (tenant, cluster);
",
];

/// The steps that the database has yet to take. It changes nothing, so a refused file stays as it is.
pub(super) fn pending<'a>(
    connection: &Connection,
    steps: &'a [&'a str],
) -> Result<&'a [&'a str], Fault> {
    let ask = "SELECT application_id, user_version, (SELECT count(*) FROM sqlite_schema)
               FROM pragma_application_id, pragma_user_version";
    let (application, version, objects): (i32, u32, u32) =
        connection.query_row(ask, [], |row| row.try_into())?;
    if application != APPLICATION && objects > 0 {
        return Err(Fault::Foreign);
    }
    steps.get(version as usize..).ok_or(Fault::Newer {
        found: version,
        known: steps.len(),
    })
}

/// Takes all the pending steps, or none.
pub(super) fn migrate(connection: &mut Connection, steps: &[&str]) -> Result<(), Fault> {
    if pending(connection, steps)?.is_empty() {
        return Ok(());
    }
    // Asked again under the lock, since another process may be doing the same.
    let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
    pending(&transaction, steps)?
        .iter()
        .try_for_each(|step| transaction.execute_batch(step))?;
    let version = steps.len();
    transaction.execute_batch(&format!(
        "PRAGMA application_id = {APPLICATION}; PRAGMA user_version = {version}"
    ))?;
    Ok(transaction.commit()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn released() -> Connection {
        let mut db = Connection::open_in_memory().unwrap();
        migrate(&mut db, MIGRATIONS).unwrap();
        db.execute("INSERT INTO clusters VALUES ('red', 'main', '{}')", [])
            .unwrap();
        db
    }

    #[test]
    fn later_step_keeps_the_records_and_shuts_out_the_earlier_release() {
        let mut db = released();
        let steps = [
            MIGRATIONS,
            &["ALTER TABLE clusters ADD note TEXT DEFAULT 'x'"],
        ]
        .concat();
        migrate(&mut db, &steps).unwrap();
        migrate(&mut db, &steps).unwrap();
        let row = db.query_row("SELECT name || note FROM clusters", [], |row| {
            row.get::<_, String>(0)
        });
        assert_eq!(row.unwrap(), "mainx");
        assert!(matches!(
            migrate(&mut db, MIGRATIONS),
            Err(Fault::Newer { .. })
        ));
    }

    #[test]
    fn step_that_fails_undoes_those_before_it() {
        let mut db = released();
        assert!(
            migrate(
                &mut db,
                &[MIGRATIONS, &["DELETE FROM clusters", "not sql"]].concat()
            )
            .is_err()
        );
        assert!(pending(&db, MIGRATIONS).unwrap().is_empty());
        assert_eq!(
            db.query_row("SELECT count(*) FROM clusters", [], |row| row.get(0)),
            Ok(1)
        );
    }

    #[test]
    fn database_of_another_program_is_refused() {
        let mut db = Connection::open_in_memory().unwrap();
        db.execute("CREATE TABLE theirs (x)", []).unwrap();
        assert!(matches!(migrate(&mut db, MIGRATIONS), Err(Fault::Foreign)));
    }
}
