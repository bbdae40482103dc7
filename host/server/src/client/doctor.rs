//! `doctor`'s checks of a server's address, and of the token.

use http::Method;
use nodeferry_engine::Result;
use nodeferry_engine::doctor::{Check, Report};
use serde_json::Value;

use super::{Client, TOKEN_VARIABLE};

impl Client {
    /// Whether the server answers, and takes the token.
    pub async fn examine(&self, report: Report<'_>) -> bool {
        if let Err(error) = self.is_ready().await {
            report(Check::failed("server", error, "Check the address, or ask the server's operator"));
            report(Check::skipped("token", "the server cannot be asked"));
            return false;
        }
        report(Check::passed("server", format_args!("{} is ready", self.address)));
        let whoami = self.get::<Value>(&["whoami"], &[]).await.map(|whoami| {
            let facts = [("tenant", "/tenant"), ("role", "/role"), ("expires", "/token/expires")];
            let fact = |(name, pointer)| Some(format!("{name} {}", whoami.pointer(pointer)?.as_str()?));
            facts.into_iter().filter_map(fact).collect::<Vec<_>>().join(", ")
        });
        let is_taken = whoami.is_ok();
        report(Check::of(
            "token",
            whoami,
            format_args!("Ask the operator for a token, and put it in {TOKEN_VARIABLE}"),
        ));
        is_taken
    }

    async fn is_ready(&self) -> Result<()> {
        self.send(self.http.request(Method::GET, format!("{}/readyz", self.address.base()))).await.map(drop)
    }
}
