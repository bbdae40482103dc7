//! Creates, lists and revokes tokens, beside any running server. Whoever can write its state may.

use std::path::{Component, Path};
use std::sync::Arc;

use nodeferry_base::{Error, ErrorKind, Result};
use nodeferry_cluster::config::check_name;

use super::check::LEASE;
use super::{Role, Token, hash, new_secret};
use crate::audit::{Audit, Class, Entry};
use crate::store::{Sqlite, Store};

/// Returns the secret, which cannot be had again. Makes the database if there is none.
pub async fn create(state: &Path, token: &Token) -> Result<String> {
    check(token)?;
    if !Sqlite::exists(state) {
        tracing::warn!(
            "{} holds no server's state yet, so one is made. Check --state",
            state.display()
        );
    }
    let store = Sqlite::open(state).await?;
    let secret = new_secret()?;
    store.add_token(hash(&secret), token).await?;
    audit(store, "createToken", token).await;
    Ok(secret)
}

/// Oldest first.
pub async fn list(state: &Path) -> Result<Vec<Token>> {
    let tokens = Sqlite::open_existing(state).await?.tokens().await?;
    Ok(tokens.into_iter().map(|(_, token)| token).collect())
}

/// Lets tokens from a backup work again: those with these ids or, with none, all.
pub async fn resume(state: &Path, ids: &[String]) -> Result<Vec<Token>> {
    let store = Sqlite::open_existing(state).await?;
    let mut tokens = store.tokens().await?;
    if ids
        .iter()
        .any(|id| tokens.iter().all(|(_, token)| token.id != *id))
    {
        return Err(no_such_token());
    }
    tokens.retain(|(_, token)| token.suspended && (ids.is_empty() || ids.contains(&token.id)));
    for (_, token) in &mut tokens {
        token.suspended = false;
        store.update_token(token).await?;
        audit(Arc::clone(&store), "resumeToken", token).await;
    }
    Ok(tokens.into_iter().map(|(_, token)| token).collect())
}

fn no_such_token() -> Error {
    Error::new(
        ErrorKind::NotFound,
        "there is no such token. `nodeferry token list` shows their ids",
    )
}

/// Takes the id, or the secret of a token that has leaked. Once this returns, no server accepts it.
pub async fn revoke(state: &Path, word: &str) -> Result<Token> {
    let store = Sqlite::open_existing(state).await?;
    let by_secret = store.token(hash(word)).await?;
    let token = store
        .remove_token(by_secret.as_ref().map_or(word, |token| &token.id))
        .await?;
    let token = token.ok_or_else(no_such_token)?;
    audit(store, "revokeToken", &token).await;
    tokio::time::sleep(LEASE).await;
    Ok(token)
}

async fn audit(store: Arc<dyn Store>, action: &str, token: &Token) {
    let detail = serde_json::to_string(token).ok();
    let entry = Entry {
        tenant: token.tenant.clone(),
        detail,
        ..Entry::new(action, &token.id)
    };
    Audit::new(store).keep(Class::Change, entry).await;
}

fn check(
    Token {
        tenant,
        role,
        cluster,
        folder,
        ..
    }: &Token,
) -> Result<()> {
    tenant
        .iter()
        .chain(cluster)
        .try_for_each(|name| check_name(name))?;
    let is_inside = |folder: &String| {
        !folder.is_empty()
            && Path::new(folder)
                .components()
                .all(|part| matches!(part, Component::Normal(_)))
    };
    let fault = match (role, tenant) {
        (Role::Operator, _) if tenant.is_some() || cluster.is_some() || folder.is_some() => {
            "an operator's token is for the whole server. Leave out --tenant, --cluster and --folder"
        }
        (Role::Read | Role::Write, None) => {
            "a read or write token belongs to a tenant. Name one with --tenant"
        }
        _ if cluster.is_some() && folder.is_some() => {
            "a token is held to a cluster or to a folder. Make one token for each"
        }
        _ if !folder.iter().all(is_inside) => {
            "--folder is a path inside the tenant's folder, with no `.` or `..`, as in results/run-1"
        }
        _ => return Ok(()),
    };
    Err(Error::usage(fault))
}
