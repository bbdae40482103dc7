//! `doctor`'s checks of a server's address, of the token, and of a cluster's jobs.

use http::Method;
use nodeferry_base::Result;
use nodeferry_jobs::{HopState, JobStatus};
use nodeferry_kit::doctor::{Check, Report};
use serde_json::Value;

use super::{Client, RemoteCluster, TOKEN_VARIABLE};

impl Client {
    /// Fails with why no cluster can be examined.
    pub async fn examine(&self, report: Report<'_>) -> Result<(), &'static str> {
        const UNASKED: &str = "the server cannot be asked";
        if let Err(error) = self.is_ready().await {
            report(Check::failed(
                "server",
                error,
                "Check the address, or ask the server's operator",
            ));
            report(Check::skipped("token", UNASKED));
            return Err(UNASKED);
        }
        report(Check::passed(
            "server",
            format_args!("{} is ready", self.address),
        ));
        let whoami = self.whoami().await.map_err(|error| {
            let remedy =
                format_args!("Ask the operator for a token, and put it in {TOKEN_VARIABLE}");
            report(Check::failed("token", error, remedy));
            UNASKED
        })?;
        let facts = [
            ("tenant", "/tenant"),
            ("role", "/role"),
            ("expires", "/token/expires"),
        ];
        let fact = |(name, pointer)| Some(format!("{name} {}", whoami.pointer(pointer)?.as_str()?));
        report(Check::passed(
            "token",
            facts
                .into_iter()
                .filter_map(fact)
                .collect::<Vec<_>>()
                .join(", "),
        ));
        match &whoami["token"] {
            token if token["folder"].is_string() => Err("the token is held to a folder"),
            Value::Object(_) if whoami["tenant"].is_null() => {
                Err("NODEFERRY_TENANT names no tenant")
            }
            _ => Ok(()),
        }
    }

    async fn is_ready(&self) -> Result<()> {
        self.send(
            self.http
                .request(Method::GET, format!("{}/readyz", self.address.base())),
        )
        .await
        .map(drop)
    }

    async fn whoami(&self) -> Result<Value> {
        self.get(&["whoami"], &[]).await
    }

    pub async fn may_write(&self) -> Result<bool> {
        Ok(self.whoami().await?["role"] != "read")
    }
}

impl RemoteCluster {
    /// A job tries the rights, the agent and the bucket from where they are used.
    pub async fn examine_jobs(&self, report: Report<'_>) {
        const REMEDY: &str =
            "Mend the job and run `nodeferry reload`, or ask the operator for the right";
        let jobs = match self.status().await {
            Ok(jobs) => jobs,
            Err(error) => return report(Check::failed("jobs", error, REMEDY)),
        };
        for JobStatus {
            job,
            policy,
            policy_error,
            refused,
            hops,
            ..
        } in jobs
        {
            let mut failing = hops
                .into_iter()
                .filter(|hop| hop.state == HopState::Failing);
            let of_hop = failing.find_map(|hop| Some(format!("{}: {}", hop.lane, hop.last_error?)));
            report(match refused.or(policy_error).or(of_hop) {
                Some(fault) => Check::failed(format_args!("job {job}"), fault, REMEDY),
                None => Check::passed(
                    format_args!("job {job}"),
                    format_args!("runs under {policy}"),
                ),
            });
        }
    }
}
