//! What a kubelet or a load balancer asks.

use super::{Caller, Problem, Reply, Route};
use crate::server::Mode;
use crate::token::Role;

const TEXT: &str = "text/plain";

pub(crate) fn routes() -> Vec<Route> {
    vec![
        Route::get("/healthz", Role::Read, async || "ok\n")
            .about("getHealth", "Succeed for as long as the server answers")
            .open()
            .gives(TEXT),
        Route::get("/readyz", Role::Read, ready)
            .about(
                "getReadiness",
                "Succeed, unless the server is stopping or cannot read its state",
            )
            .open()
            .gives(TEXT),
    ]
}

/// It does not wait for clusters to open, or one tenant's slow provider would keep all others out.
async fn ready(caller: Caller) -> Reply<&'static str> {
    let server = caller.server();
    server.check_not_stopping()?;
    if let Mode::Tenants(tenancy) = &server.mode
        && let Err(error) = tenancy.store.token_revision().await
    {
        tracing::error!("{error}");
        return Err(Problem::not_ready(
            "the server cannot read its state. Its log says why",
        ));
    }
    Ok("ok\n")
}
