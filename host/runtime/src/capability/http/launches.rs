//! Holds a plugin to `limits.max_nodes` where the host can read its requests: those that it signs for EC2.
//!
//! The host found room for the nodes of one `create`. Any instance beyond those is refused.

use std::collections::HashSet;

use bytes::Bytes;
use parking_lot::Mutex;

use super::action::Action;
use crate::error::{ErrorKind, Failure};

/// They start instances in numbers that the request does not plainly give.
const UNCOUNTABLE: [&str; 8] = [
    "CreateFleet",
    "ModifyFleet",
    "ModifySpotFleetRequest",
    "RequestSpotFleet",
    "RequestSpotInstances",
    "RunScheduledInstances",
    "StartInstances",
    "ImportInstance",
];

/// Shared by the repeats of one call. The default allows none.
#[derive(Default)]
pub(crate) struct Launches(Mutex<Tally>);

#[derive(Default)]
struct Tally {
    left: u32,
    /// Requests with a client token, which one account in one region acts on once however often they are sent.
    repeatable: HashSet<blake3::Hash>,
}

/// It stands unless EC2 plainly refuses: a request with no answer may have succeeded.
pub(super) struct Reservation {
    count: u32,
    request: blake3::Hash,
}

impl Launches {
    pub(crate) fn of(count: u32) -> Self {
        Self(Mutex::new(Tally {
            left: count,
            repeatable: HashSet::new(),
        }))
    }

    pub(super) fn reserve(
        &self,
        origin: &str,
        credential: &str,
        action: Option<&Action<'_>>,
        body: &[u8],
    ) -> Result<Option<Reservation>, Failure> {
        let refusal = |why: &str| {
            ErrorKind::OverLimit.because(format!("{why}, which `limits.max_nodes` does not allow"))
        };
        let uncountable = || refusal("sent EC2 a request whose instances the host cannot count");
        let action = action.ok_or_else(uncountable)?;
        if UNCOUNTABLE
            .iter()
            .any(|name| name.eq_ignore_ascii_case(&action.name))
        {
            return Err(uncountable());
        }
        if !action.name.eq_ignore_ascii_case("RunInstances") {
            return Ok(None);
        }
        let count: u32 = action
            .parameter("MaxCount")
            .and_then(|count| count.parse().ok())
            .ok_or_else(uncountable)?;
        // Neither an origin nor a credential's name holds a line break.
        let mut hasher = blake3::Hasher::new();
        hasher
            .update(format!("{origin}\n{credential}\n").as_bytes())
            .update(body);
        let mut tally = self.0.lock();
        let request = hasher.finalize();
        if tally.repeatable.contains(&request) {
            return Ok(None);
        }
        let left = tally.left.checked_sub(count);
        tally.left =
            left.ok_or_else(|| refusal("tried to launch more instances than it was asked for"))?;
        if action
            .parameter("ClientToken")
            .is_some_and(|token| !token.trim().is_empty())
        {
            tally.repeatable.insert(request);
        }
        Ok(Some(Reservation { count, request }))
    }

    pub(super) fn settle(&self, reservation: Reservation, response: &http::Response<Bytes>) {
        // EC2 counts a lack of capacity, and throttling, among its own faults.
        let says = |code| String::from_utf8_lossy(response.body()).contains(code);
        let status = response.status();
        if status.is_client_error()
            || status.is_server_error()
                && (says("<Code>Insufficient") || says("<Code>RequestLimitExceeded"))
        {
            let mut tally = self.0.lock();
            tally.left += reservation.count;
            tally.repeatable.remove(&reservation.request);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether the launch is let through. EC2 answers it with `status`.
    fn launch(launches: &Launches, fields: &str, status: u16) -> bool {
        launch_at(launches, "https://east.test", "aws", fields, status)
    }

    fn launch_at(
        launches: &Launches,
        origin: &str,
        credential: &str,
        fields: &str,
        status: u16,
    ) -> bool {
        let request =
            http::Request::post("/").header("content-type", "application/x-www-form-urlencoded");
        let request = request
            .body(format!("Action=RunInstances&{fields}").into_bytes())
            .unwrap();
        let response = http::Response::builder()
            .status(status)
            .body(Bytes::new())
            .unwrap();
        let reserved = launches.reserve(
            origin,
            credential,
            Action::of(&request).as_ref(),
            request.body(),
        );
        reserved
            .map(|reservation| reservation.map(|made| launches.settle(made, &response)))
            .is_ok()
    }

    #[test]
    fn a_launch_counts_unless_it_is_refused_or_repeats_one_with_its_token() {
        let launches = Launches::of(3);
        assert!(!launch(&launches, "MaxCount=4", 200));
        assert!(launch(&launches, "MaxCount=3", 400));
        assert!(launch(&launches, "MaxCount=2&ClientToken=a", 500));
        assert!(launch(&launches, "MaxCount=2&ClientToken=a", 200));
        assert!(!launch(&launches, "MaxCount=2&ClientToken=b", 200));
        assert!(launch(&launches, "MaxCount=1", 200));
        assert!(!launch(&launches, "MaxCount=1", 200));
    }

    #[test]
    fn a_token_counts_again_in_another_region_or_account() {
        let launches = Launches::of(1);
        let at = |origin, credential| {
            launch_at(
                &launches,
                origin,
                credential,
                "MaxCount=1&ClientToken=a",
                200,
            )
        };
        assert!(at("https://east.test", "aws"));
        assert!(!at("https://west.test", "aws"));
        assert!(!at("https://east.test", "other"));
        assert!(at("https://east.test", "aws"));
    }
}
