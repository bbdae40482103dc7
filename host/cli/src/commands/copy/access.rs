//! The flags that say how to ask a bucket. Each stands for a variable, which jobs read too.

use nodeferry_bucket::{ANONYMOUS_VARIABLE, PAYER_VARIABLE};

use crate::session::Session;

#[derive(clap::Args)]
pub(crate) struct BucketAccess {
    /// Use no credentials, as for a public bucket
    #[arg(long)]
    no_sign_request: bool,
    /// Agree to pay for requests to an S3 bucket that asks for that
    #[arg(long, value_name = "WHO", value_parser = ["requester"], conflicts_with = "no_sign_request")]
    request_payer: Option<String>,
}

impl BucketAccess {
    pub(crate) fn apply(&self, session: &Session) -> Session {
        match &self.request_payer {
            Some(payer) => session.with_variable(PAYER_VARIABLE, payer),
            None if self.no_sign_request => session.with_variable(ANONYMOUS_VARIABLE, "true"),
            None => session.clone(),
        }
    }
}
